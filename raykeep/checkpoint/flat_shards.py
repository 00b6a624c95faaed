"""Finds a rank's part of each weight under ZeRO-3 and FSDP1, with no collective.

Both cut a weight as a flat row of elements, and their `state_dict` is either empty or gathered.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from raykeep.checkpoint.errors import CheckpointError

_FSDP_CHILD = "_fsdp_wrapped_module"
_PASS_THE_WRAPPER = "FSDP1's outermost wrapper holds some of these weights; pass that"


class FlatShard(NamedTuple):
    shape: tuple[int, ...]  # of the whole weight
    start: int  # the first of its elements that this rank holds
    values: Any  # a flat tensor, which may be empty
    requires_grad: bool


def _handle_of(module: Any) -> Any:
    return vars(module).get("_handle") if _FSDP_CHILD in module._modules else None


def _lost_its_weights(module: Any) -> bool:
    """Say whether FSDP1 manages it without `use_orig_params`, and so has taken its parameters."""
    return vars(module).get("_fsdp_use_orig_params") is False


def _is_outside_its_wrapper(module: Any) -> bool:
    if _FSDP_CHILD in module._modules:
        return False
    return _lost_its_weights(module) or any(map(_is_outside_its_wrapper, module.children()))


def has_flat_shards(module: Any) -> bool:
    if any(_handle_of(each) is not None or _lost_its_weights(each) for each in module.modules()):
        return True
    return any(hasattr(p, "ds_id") or hasattr(p, "_fsdp_flattened") for p in module.parameters())


def flat_shards(model: Any, handles: Iterable[Any] = ()) -> dict[str, FlatShard]:
    """Return this rank's part of each weight and persistent buffer. An unsharded one is whole.

    For a model inside FSDP1's outermost wrapper, `handles` must have that wrapper's.
    """
    if not (handles := set(handles)) and _is_outside_its_wrapper(model):
        raise CheckpointError(_PASS_THE_WRAPPER)
    handles |= set(map(_handle_of, model.modules())) - {None}
    flat_parameters = {id(each.flat_param) for each in handles}
    flattened: dict[int, dict[str, FlatShard]] = {}
    for module, name, shard in (each for handle in handles for each in _of_fsdp(handle)):
        flattened.setdefault(id(module), {})[name] = shard
    found: dict[str, FlatShard] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        buffers = module._buffers.items()
        saved = {n: each for n, each in buffers if n not in module._non_persistent_buffers_set}
        tensors = dict(module._parameters.items()) | saved
        shards = flattened.get(id(module), {})
        own = {
            name: _of_tensor(each)
            for name, each in tensors.items()
            if each is not None and name not in shards and id(each) not in flat_parameters
        }
        found |= {f"{prefix}.{name}".lstrip("."): each for name, each in (shards | own).items()}
    return found


def _of_tensor(tensor: Any) -> FlatShard:
    if hasattr(tensor, "_fsdp_flattened"):
        raise CheckpointError(_PASS_THE_WRAPPER)
    if not hasattr(tensor, "ds_id"):
        return FlatShard(tuple(tensor.shape), 0, tensor.detach().reshape(-1), tensor.requires_grad)
    import torch.distributed as dist

    shard = tensor.ds_tensor.detach()
    start = shard.numel() * dist.get_rank(tensor.ds_process_group)
    values = shard[: max(tensor.ds_numel - start, 0)]
    return FlatShard(tuple(tensor.ds_shape), start, values, tensor.requires_grad)


def _of_fsdp(handle: Any) -> Iterator[tuple[Any, str, FlatShard]]:
    """Yield each weight in a flat parameter, with its module and its name there."""
    flat, shards = handle.flat_param, {}
    local = getattr(flat, "_local_shard", flat).detach()
    weights = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
    originals = getattr(flat, "_params", None) or [flat] * len(flat._shapes)
    trained = (each.requires_grad for each in originals)
    for info, shape, place in weights:
        start, values = 0, local[:0]
        if place.in_shard:
            start = place.intra_param_start_idx
            values = local.narrow(0, place.offset_in_shard, place.numel_in_shard)
        shard = FlatShard(tuple(shape), start, values, next(trained))
        shards[id(info.module), info.param_name] = shard
        yield info.module, info.param_name, shard
    for tied in flat._shared_param_infos:
        yield tied.module, tied.param_name, shards[id(tied.prim_module), tied.prim_param_name]
