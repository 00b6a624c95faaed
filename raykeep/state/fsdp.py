"""Handles FSDP1's and FSDP2's modules, and `torch.distributed`'s objects, in a save and a load."""

from collections.abc import Iterable
from typing import Any

from raykeep.checkpoint.sharded import is_dtensor, local_of
from raykeep.state.transient import MODULE_MEMBERS
from raykeep.util.imported import imported

# FSDP2's own state, under a name that differs in each process.
_FSDP_STATE = "__composable_api_state_key"
_OF_A_WRAPPER = {*MODULE_MEMBERS, "training", "_handle"}  # all else is FSDP1's bookkeeping


def without_internals(owner: object, attributes: dict[str, Any]) -> dict[str, Any]:
    """Leave out the attributes that are DTensor's or FSDP's own, and so no part of the state."""
    pairs = attributes.items()
    if "_spec" in attributes and is_dtensor(owner):
        return {name: each for name, each in pairs if name not in ("_local_tensor", "_spec")}
    if "_is_flat_param" in attributes:
        return {name: each for name, each in pairs if name == "_is_grad_none_mask"}
    if "flat_param" in attributes and is_handle(type(owner)):
        return {"flat_param": attributes["flat_param"]}
    if "_exec_order_data" in attributes and _is_wrapper(owner):
        return {name: each for name, each in pairs if name in _OF_A_WRAPPER}
    if "_is_fsdp_managed_module" in attributes or (
        "_modules" in attributes and fsdp_modules([owner])
    ):
        return {n: v for n, v in pairs if not n.startswith(_FSDP_STATE) and not _is_flat_view(v)}
    return attributes


def _is_wrapper(value: object) -> bool:
    fsdp = imported("torch.distributed.fsdp")
    return fsdp is not None and isinstance(value, fsdp.FullyShardedDataParallel)


def is_handle(cls: type) -> bool:
    return cls.__name__ == "FlatParamHandle" and cls.__module__.startswith("torch.")


def _is_flat_view(value: object) -> bool:
    """Say whether it is a weight as FSDP1's forward pass has left it, over freed memory."""
    is_tensor = type(value) is imported("torch").Tensor
    return is_tensor and hasattr(getattr(value, "_base", None), "_is_flat_param")


def is_flattened(parameter: Any) -> bool:
    """Say whether a module's parameter only shows a part of one of FSDP1's flat parameters."""
    return hasattr(parameter, "_fsdp_flattened") or _is_flat_view(parameter)


def is_process_group(value: object) -> bool:
    """Say whether this is a process group or a device mesh, which dies with its rendezvous."""
    distributed = imported("torch.distributed")
    kinds = getattr(distributed, "ProcessGroup", None), getattr(distributed, "DeviceMesh", None)
    return any(each in kinds for each in type(value).__mro__)


def fsdp_modules(values: Iterable[Any]) -> list[Any]:
    fsdp = imported("torch.distributed.fsdp")
    return [each for each in values if isinstance(each, fsdp.FSDPModule)] if fsdp else []


def reshard(values: list[Any]) -> None:
    """Free the gathered copies that a forward pass with no backward leaves in place of shards."""
    for module in fsdp_modules(values):
        module.reshard()
    for handle in (each for each in values if is_handle(type(each))):
        has_run = hasattr(handle.flat_param, "_local_shard")
        if has_run and handle.uses_sharded_strategy and not handle.needs_unshard():
            handle.reshard(True)


def adopt_loaded_shards(values: Iterable[Any]) -> None:
    """Point FSDP1 at its flat parameters' memory, which a load may have put on another device."""
    for flat in (each.flat_param for each in values if is_handle(type(each))):
        if hasattr(flat, "_local_shard"):
            flat._local_shard = flat.data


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
