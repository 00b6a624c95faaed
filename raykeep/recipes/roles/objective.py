"""Computes GRPO's advantages and loss."""

from dataclasses import dataclass

import torch
from torch import Tensor


def group_advantages(rewards: Tensor, group_size: int) -> Tensor:
    """Standardise each reward among the samples of its own prompt, which lie side by side.

    A NaN is a reward that is not known. It gets no advantage, and does not count for the others.
    """
    groups = rewards.view(-1, group_size)
    centred = (groups - groups.nanmean(dim=1, keepdim=True)).nan_to_num(0.0)
    known = groups.isfinite().sum(dim=1, keepdim=True)
    spread = (centred.square().sum(dim=1, keepdim=True) / (known - 1).clamp(min=1)).sqrt()
    return (centred / (spread + 1e-4)).flatten()


@dataclass(frozen=True)
class Objective:
    """One value for each sample: the mean over the tokens that it generated."""

    loss: Tensor
    kl: Tensor
    clipped: Tensor
    logprob_gap: Tensor  # between the engine and the policy


def objective(
    logprobs: Tensor,
    old: Tensor,
    reference: Tensor,
    sampled: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    clip: float,
    kl_weight: float,
    importance_cap: float,
) -> Objective:
    """Compute the clipped surrogate, plus the k3 estimate of the KL from the reference.

    `old` is the policy's own log-probability before this batch's updates, and `sampled` the
    engine's. Each token is weighted by their ratio, up to the cap; a cap of 0 turns that off.
    """
    # Padding is zeroed before exp(): an overflow there would turn the gradient into NaN.
    ratio = (logprobs - old).masked_fill(~mask, 0).exp()
    gap = (reference - logprobs).masked_fill(~mask, 0)
    kl = gap.exp() - gap - 1
    plain = ratio * advantages[:, None]
    bounded = ratio.clamp(1 - clip, 1 + clip) * advantages[:, None]
    drift = (old - sampled).masked_fill(~mask, 0)
    importance = drift.exp().clamp(max=importance_cap) if importance_cap else 1.0
    loss = kl_weight * kl - importance * torch.minimum(plain, bounded)

    def per_sample(values: Tensor) -> Tensor:
        return (values * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)

    return Objective(*map(per_sample, (loss, kl, (bounded < plain).float(), drift.abs())))
