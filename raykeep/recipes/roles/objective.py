"""Computes the advantages and the loss of GRPO, and of DAPO, Dr. GRPO and GSPO."""

from dataclasses import dataclass

import torch
from torch import Tensor


def group_advantages(rewards: Tensor, group_size: int, *, scale: bool = True) -> Tensor:
    """Standardise each reward among the samples of its own prompt, which lie side by side.

    Without `scale` it is only centred, as in Dr. GRPO.
    A NaN is a reward that is not known. It gets no advantage, and does not count for the others.
    """
    groups = rewards.view(-1, group_size)
    centred = (groups - groups.nanmean(dim=1, keepdim=True)).nan_to_num(0.0)
    if not scale:
        return centred.flatten()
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
    clip_high: float | None = None,
    sequence_ratio: bool = False,
) -> Objective:
    """Compute the clipped surrogate, plus the k3 estimate of the KL from the reference.

    `old` is the policy's own log-probability before this batch's updates, and `sampled` the
    engine's. Each token is weighted by their ratio, up to the cap; a cap of 0 turns that off.
    With `sequence_ratio`, what is clipped is the geometric mean of a sample's ratios, as in GSPO.
    """

    def per_sample(values: Tensor) -> Tensor:
        return (values * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)

    # Padding is zeroed before exp(): an overflow there would turn the gradient into NaN.
    log_ratio = (logprobs - old).masked_fill(~mask, 0)
    ratio = (per_sample(log_ratio)[:, None] if sequence_ratio else log_ratio).exp()
    gap = (reference - logprobs).masked_fill(~mask, 0)
    kl = gap.exp() - gap - 1
    plain = ratio * advantages[:, None]
    bounded = (
        ratio.clamp(1 - clip, 1 + (clip if clip_high is None else clip_high)) * advantages[:, None]
    )
    drift = (old - sampled).masked_fill(~mask, 0)
    importance = drift.exp().clamp(max=importance_cap) if importance_cap else 1.0
    loss = kl_weight * kl - importance * torch.minimum(plain, bounded)
    return Objective(*map(per_sample, (loss, kl, (bounded < plain).float(), drift.abs())))


def sample_weights(loss_type: str, mask: Tensor, max_new_tokens: int) -> Tensor:
    """Return each sample's weight in the batch's mean loss. `mask` is the whole batch's.

    GRPO counts each sample alike, and DAPO each token. Dr. GRPO divides by a constant length.
    """
    lengths = mask.sum(dim=1).float()
    if loss_type == "dapo":
        return lengths / lengths.mean().clamp(min=1)
    return lengths / max_new_tokens if loss_type == "dr_grpo" else torch.ones_like(lengths)
