"""Handles FSDP's modules and `torch.distributed`'s objects in a save and a restore."""

import sys
from collections.abc import Iterable
from typing import Any

from raykeep.checkpoint.sharded import is_dtensor, local_of

# FSDP's own state, under a name that differs in each process.
_FSDP_STATE = "__composable_api_state_key"


def is_internal(owner: object, attribute: str) -> bool:
    """Say whether an attribute is DTensor's or FSDP's own, and so no part of the state."""
    if attribute in ("_local_tensor", "_spec"):
        return is_dtensor(owner)
    return attribute.startswith(_FSDP_STATE)


def is_process_group(value: object) -> bool:
    """Say whether this is a process group or a device mesh, which dies with its rendezvous."""
    distributed = sys.modules.get("torch.distributed")
    kinds = getattr(distributed, "ProcessGroup", None), getattr(distributed, "DeviceMesh", None)
    return any(each in kinds for each in type(value).__mro__)


def fsdp_modules(values: Iterable[Any]) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [each for each in values if isinstance(each, fsdp.FSDPModule)] if fsdp else []


def reshard(modules: Iterable[Any]) -> None:
    """Free the gathered copies that a forward pass with no backward leaves in place of shards.

    This needs no message, but every rank must do it at the same point, or their next gathers would
    not match.
    """
    for module in modules:
        module.reshard()


def sharded_dims(tensor: Any) -> list[int | None] | None:
    """Return the tensor's dimension that each of its mesh's splits. None for other placements."""
    from torch.distributed.tensor import Shard

    if not all(each.is_replicate() or type(each) is Shard for each in tensor.placements):
        return None
    return [getattr(each, "dim", None) for each in tensor.placements]


def empty_on_mesh(shape: tuple[int, ...], dtype: Any, mesh: Any, dims: list[int | None]) -> Any:
    from torch.distributed.tensor import Replicate, Shard, empty

    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    return empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)


def same_memory(one: Any, other: Any) -> bool:
    one, other = local_of(one), local_of(other)
    return (one.device, one.dtype, one.data_ptr()) == (other.device, other.dtype, other.data_ptr())
