"""Shards a model and its batches over a role's ranks. With one rank, it changes nothing."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if size() > 1 else 0


def shard(model: Any, device: torch.device, *, bf16: bool) -> None:
    """Apply FSDP2 to each transformer block, so that a rank holds only one whole at a time."""
    if size() == 1:
        return
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (size(),))
    precision = MixedPrecisionPolicy(*((torch.bfloat16, torch.float32) if bf16 else ()))
    for module in reversed(list(model.modules())):
        if type(module).__name__ in (model._no_split_modules or ()):
            fully_shard(module, mesh=mesh, mp_policy=precision)
    fully_shard(model, mesh=mesh, mp_policy=precision)


def own_elements(weight: Any) -> tuple[int, Tensor]:
    """Return this rank's part of a weight as a flat view, after the index of its first element."""
    if not hasattr(weight, "to_local"):
        return 0, weight.detach().view(-1)
    rows = -(-len(weight) // size())  # FSDP cuts the first dimension as `torch.chunk` does
    return rank() * rows * (weight.numel() // len(weight)), weight.detach().to_local().view(-1)


def own_rows(count: int, micro_batch: int) -> Iterator[tuple[slice, int]]:
    """Yield this rank's micro-batches, each with a weight of 1.

    The ranks must all make as many passes, so one with no rows left gets a row of weight 0.
    """
    own, ranks = rank(), size()
    for start in range(0, count, micro_batch * ranks):
        rows = min(micro_batch * ranks, count - start)
        first, stop = (start + rows * n // ranks for n in (own, own + 1))
        yield (slice(first, stop), 1) if stop > first else (slice(start, start + 1), 0)


def summed(tensor: Tensor) -> Tensor:
    if size() > 1:
        dist.all_reduce(tensor)
    return tensor


def like(weight: Any, tensor: Tensor) -> Any:
    """Return this rank's shard of a tensor that every rank has whole, sharded as `weight` is."""
    if size() == 1:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, weight.device_mesh, weight.placements)


def whole(tensor: Any) -> Any:
    return tensor.full_tensor() if size() > 1 else tensor
