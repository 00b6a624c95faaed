"""Sampled completions, and their log-probabilities under a causal language model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Samples:
    """One row a sample: a prompt padded on the left, then its completion padded on the right."""

    tokens: Tensor
    attention: Tensor
    prompt_width: int
    texts: list[str]
    finished: list[bool]

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def completion_mask(self) -> Tensor:
        """True for each generated token, the one that ends the completion included."""
        return self.attention[:, self.prompt_width :]

    def micro_batches(self, size: int) -> Iterator[slice]:
        return (slice(start, start + size) for start in range(0, len(self), size))


def token_logprobs(model: Any, samples: Samples, rows: slice, temperature: float) -> Tensor:
    """The log-probability of each completion token in `rows`, at the sampling temperature."""
    tokens = samples.tokens[rows].to(model.device)
    attention = samples.attention[rows, :-1].to(model.device).long()
    targets = tokens[:, samples.prompt_width :]
    width = targets.shape[1]
    logits = model(
        input_ids=tokens[:, :-1],
        attention_mask=attention,
        position_ids=(attention.cumsum(dim=1) - 1).clamp(min=0),
        use_cache=False,
        logits_to_keep=width,
    ).logits[:, -width:]
    logprobs: Tensor = (logits.float() / temperature).log_softmax(dim=-1)
    return logprobs.gather(-1, targets[..., None]).squeeze(-1)
