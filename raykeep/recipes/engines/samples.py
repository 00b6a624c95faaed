"""Holds a batch of sampled completions as padded tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from raykeep.recipes.engines.protocol import Completion


@dataclass(frozen=True)
class Samples:
    """One row a sample: a prompt padded on the left, then its completion padded on the right."""

    tokens: Tensor
    attention: Tensor
    prompt_width: int
    texts: list[str]
    finished: list[bool]
    logprobs: Tensor  # the engine's, of each completion token

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def completion_mask(self) -> Tensor:
        """True for each generated token, the one that ends the completion included."""
        return self.attention[:, self.prompt_width :]

    def completions(self) -> list[list[int]]:
        rows = zip(self.tokens[:, self.prompt_width :], self.completion_mask, strict=True)
        return [tokens[mask].tolist() for tokens, mask in rows]

    def statistics(self) -> dict[str, float]:
        length = self.completion_mask.sum().item() / len(self)
        return {"length": length, "cut_off": 1 - sum(self.finished) / len(self)}

    def only(self, rows: list[int]) -> "Samples":
        lists = [self.texts[n] for n in rows], [self.finished[n] for n in rows]
        tensors = self.tokens[rows], self.attention[rows]
        return Samples(*tensors, self.prompt_width, *lists, self.logprobs[rows])

    @staticmethod
    def of(
        prompts: Sequence[list[int]],
        completions: Sequence[Completion],
        texts: list[str],
        finished: list[bool],
    ) -> "Samples":
        before, after = padded(prompts, left=True), padded([each.tokens for each in completions])
        tokens, attention = (torch.cat(pair, dim=1) for pair in zip(before, after, strict=True))
        logprobs, _ = padded([each.logprobs for each in completions])
        return Samples(tokens, attention, before[0].shape[1], texts, finished, logprobs)

    @staticmethod
    def joined(parts: "Sequence[Samples]") -> "Samples":
        """Join several batches. Padding is masked, so any token will do for it."""
        left = max(part.prompt_width for part in parts)
        right = max(part.completion_mask.shape[1] for part in parts)
        pads = [(left - p.prompt_width, right - p.completion_mask.shape[1]) for p in parts]
        return Samples(
            torch.cat([pad(part.tokens, by) for part, by in zip(parts, pads, strict=True)]),
            torch.cat([pad(part.attention, by) for part, by in zip(parts, pads, strict=True)]),
            left,
            [text for part in parts for text in part.texts],
            [each for part in parts for each in part.finished],
            torch.cat([pad(p.logprobs, (0, by[1])) for p, by in zip(parts, pads, strict=True)]),
        )


def padded(rows: Sequence[Sequence[float]], *, left: bool = False) -> tuple[Tensor, Tensor]:
    """Return the rows as one tensor, and a mask of the values that are not padding."""
    tensors, side = [torch.tensor(row) for row in rows], "left" if left else "right"
    masks = [torch.ones(len(row), dtype=torch.bool) for row in rows]
    return pad_sequence(tensors, True, 0, side), pad_sequence(masks, True, 0, side)
