"""The arithmetic of GRPO: tensors in, tensors out."""

from dataclasses import dataclass

import torch
from torch import Tensor


def group_advantages(rewards: Tensor, group_size: int) -> Tensor:
    """Standardise each reward among the samples of its own prompt, which lie side by side."""
    groups = rewards.view(-1, group_size)
    centred = groups - groups.mean(dim=1, keepdim=True)
    return (centred / (groups.std(dim=1, keepdim=True) + 1e-4)).flatten()


@dataclass(frozen=True)
class Objective:
    """One value for each sample: the mean over the tokens that it generated."""

    loss: Tensor
    kl: Tensor
    clipped: Tensor


def objective(
    logprobs: Tensor,
    old: Tensor,
    reference: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    clip: float,
    kl_weight: float,
) -> Objective:
    """The clipped surrogate plus the k3 estimate of the KL divergence from the reference."""
    # Padding is zeroed before exp(): an overflow there would turn the gradient into NaN.
    ratio = (logprobs - old).masked_fill(~mask, 0).exp()
    gap = (reference - logprobs).masked_fill(~mask, 0)
    kl = gap.exp() - gap - 1
    plain = ratio * advantages[:, None]
    bounded = ratio.clamp(1 - clip, 1 + clip) * advantages[:, None]
    loss = kl_weight * kl - torch.minimum(plain, bounded)

    def per_sample(values: Tensor) -> Tensor:
        return (values * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)

    return Objective(per_sample(loss), per_sample(kl), per_sample((bounded < plain).float()))
