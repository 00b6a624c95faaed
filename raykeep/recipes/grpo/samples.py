"""Sampled completions, and their log-probabilities under a causal language model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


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

    @staticmethod
    def joined(parts: "Sequence[Samples]") -> "Samples":
        """One batch from several. Padding is masked, so any token will do for it."""
        left = max(part.prompt_width for part in parts)
        right = max(part.completion_mask.shape[1] for part in parts)
        pads = [(left - p.prompt_width, right - p.completion_mask.shape[1]) for p in parts]
        return Samples(
            torch.cat([pad(part.tokens, by) for part, by in zip(parts, pads, strict=True)]),
            torch.cat([pad(part.attention, by) for part, by in zip(parts, pads, strict=True)]),
            left,
            [text for part in parts for text in part.texts],
            [each for part in parts for each in part.finished],
        )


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
