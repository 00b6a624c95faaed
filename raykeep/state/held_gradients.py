"""Shows the gradients that FSDP holds back, and the flags that govern them, as attributes.

FSDP keeps them in objects of its own, which are no part of the state. Here they appear as further
attributes of an FSDP2 module, or of FSDP1's wrapper and handle, so that a save, a load and the
check treat them like any other. Each is there only while it is not at its default.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

from raykeep.checkpoint.sharded import is_dtensor
from raykeep.errors import RaykeepError, Refused
from raykeep.state import fsdp, trees
from raykeep.state.trees import Path
from raykeep.util.imported import imported

_PREFIX = "fsdp:"  # the names are stored
_HELD = f"{_PREFIX}held:"
# With their defaults. No version of torch has them all.
_FLAGS_OF_A_GROUP = {
    "reduce_grads": True,
    "all_reduce_grads": True,
    "reshard_after_backward": True,
    "unshard_in_backward": True,
    "gradient_divide_factor": None,
    "reduce_scatter_reduce_op": None,
    "force_sum_reduction_for_comms": False,
    "reduce_scatter_unused_params": False,
}


class _Slot(NamedTuple):
    name: str
    value: Any
    default: Any
    put: Callable[[Any], object]


def is_shown(name: object) -> bool:
    return isinstance(name, str) and name.startswith(_PREFIX)


def of(owner: Any) -> dict[str, Any]:
    """Return the further attributes of an object. It runs no collective."""
    found = {each.name: each.value for each in _slots(owner) if each.value is not each.default}
    return {n: _wrapped(each) if n.startswith(_HELD) else each for n, each in found.items()}


def assign(owner: Any, attributes: dict[str, Any]) -> None:
    slots = {each.name: each for each in _slots(owner)}
    for name, value in attributes.items():
        if name in slots:
            slots[name].put(value)
        elif name.startswith(_HELD):
            raise RaykeepError(
                f"the checkpoint has gradients that FSDP held back in a {type(owner).__name__}, "
                "which is no longer sharded in the same way; shard it as before"
            )


def remove(owner: Any, name: str) -> None:
    for each in _slots(owner):
        if each.name == name:
            each.put(each.default)


def refuse_another_size(paths: Iterable[Path], size: int) -> None:
    """Raise if one of these paths of a state that `size` ranks have saved is a held gradient."""
    owners = (p[:n] for p in paths for n, name in enumerate(p) if str(name).startswith(_HELD))
    if found := sorted(set(owners), key=trees.shown):
        raise of_another_size(trees.named(found) or "the actor", size)


def of_another_size(owner: str, size: int) -> Refused:
    return Refused(
        f"FSDP holds back gradients of {owner}, which are each rank's own and load only at the "
        f"number of ranks that saved them. Resume at {size}, and stop after a step that has "
        "synchronised them"
    )


def set_gradient(tensor: Any, gradient: Any) -> None:
    """Set `grad`, also to a whole gradient on a shard, which FSDP1 leaves and torch refuses."""
    if gradient is None or _form(gradient) == _form(tensor):
        tensor.grad = gradient
    elif not hasattr(tensor, "grad_dtype") or tensor.grad_dtype == tensor.dtype:
        tensor.grad = tensor.new_empty(()).expand(tensor.shape)
        tensor.grad.data = gradient
    else:  # it allows gradients of another type
        tensor.grad = gradient


def remind_ddp(values: Iterable[Any]) -> None:
    """Tell DDP which parameters the backward passes under `no_sync` have reached.

    With `find_unused_parameters` it synchronises only those, and its note of them cannot be read.
    """
    if (torch := imported("torch")) is None:
        return
    for ddp in (
        each for each in values if isinstance(each, torch.nn.parallel.DistributedDataParallel)
    ):
        if ddp.find_unused_parameters and not (ddp.static_graph or ddp.require_forward_param_sync):
            for each in ddp.parameters():
                if each.requires_grad and each.grad is not None:
                    _reach(torch, each)


def _reach(torch: Any, parameter: Any) -> None:
    """Run a backward pass that brings no gradient, and that the user's hooks do not see."""
    with patch.dict(parameter._backward_hooks or {}, clear=True), torch.enable_grad():
        torch._C._functions.UndefinedGrad()(parameter).backward(parameter.detach())


def _form(tensor: Any) -> object:
    return None if tensor.is_nested else (tensor.shape, tensor.dtype, tensor.device)


def _slots(owner: Any) -> Iterator[_Slot]:
    if (library := imported("torch.distributed.fsdp")) is None:
        return
    if isinstance(owner, library.FSDPModule):
        yield from _of_fsdp2(owner)
    elif isinstance(owner, library.FullyShardedDataParallel):
        yield _flag(owner, "_sync_gradients", default=True)
    elif fsdp.is_handle(type(owner)):
        flat = owner.flat_param
        yield _flag(flat, "_post_backward_called", default=False)
        saved = getattr(flat, "_saved_grad_shard", None)
        yield _Slot(f"{_HELD}shard", saved, None, partial(_set_saved_shard, flat))


def _flag(holder: Any, name: str, *, default: Any, suffix: str = "") -> _Slot:
    shown = f"{_PREFIX}{name.lstrip('_')}{suffix}"
    return _Slot(shown, getattr(holder, name, default), default, partial(setattr, holder, name))


def _set_saved_shard(flat: Any, held: dict[str, Any] | None) -> None:
    vars(flat).pop("_saved_grad_shard", None)  # FSDP1 asks whether it is there
    if held is not None:
        flat._saved_grad_shard = held[trees.GRAD]


def _of_fsdp2(module: Any) -> Iterator[_Slot]:
    state = module._get_fsdp_state()
    if state._modules[0] is not module:  # several that were sharded as one
        return
    if state._is_root is not False:  # the others share the root's from its first forward pass
        yield _flag(state._state_ctx, "is_last_backward", default=True)
    own = vars(state)
    groups = filter(None, own.get("_fsdp_param_groups", [own.get("_fsdp_param_group")]))
    for number, group in enumerate(groups):
        suffix = f":{number}" if number else ""
        for name, default in _FLAGS_OF_A_GROUP.items():
            yield _flag(group, name, default=default, suffix=suffix)
        if (partly := group._partial_reduce_output) is not None and group._post_reduce_event:
            group.device_handle.current_stream().wait_event(group._post_reduce_event)
        yield _Slot(f"{_HELD}partial{suffix}", partly, None, partial(_set_partial, group))
        for index, each in enumerate(group.fsdp_params):
            name = f"{each._module_info.param_name}{index}{suffix}"
            whole = getattr(getattr(each, "_unsharded_param", None), "grad", None)
            yield _Slot(f"{_HELD}{name}", whole, None, partial(_set_whole, group, each))
            if isinstance(getattr(type(each), "unsharded_accumulated_grad", None), property):
                continue  # in a newer torch it is only another name for that gradient
            summed, put = each.unsharded_accumulated_grad, partial(_set_summed, group, each)
            yield _Slot(f"{_HELD}sum:{name}", summed, None, put)


def _wrapped(gradient: Any) -> dict[str, Any]:
    """Under this key the check takes it for a gradient. A DTensor's is this rank's own too."""
    gradient = gradient.wait() if hasattr(gradient, "trigger_wait") else gradient
    if not is_dtensor(gradient):
        return {trees.GRAD: gradient}
    return _wrapped(gradient._local_tensor) | {"placements": gradient.placements}


def _unwrapped(held: dict[str, Any], whole: Any) -> Any:
    if "placements" not in held:
        return held[trees.GRAD]
    spread = held[trees.GRAD], whole.device_mesh, held["placements"]
    from_local = imported("torch.distributed.tensor").DTensor.from_local
    return from_local(*spread, shape=whole.shape, stride=whole.stride())


def _set_partial(group: Any, held: dict[str, Any] | None) -> None:
    group._partial_reduce_output = held and held[trees.GRAD]


def _set_whole(group: Any, parameter: Any, held: dict[str, Any] | None) -> None:
    whole = _whole_of(group, parameter)
    whole.grad = held and _unwrapped(held, whole)


def _set_summed(group: Any, parameter: Any, held: dict[str, Any] | None) -> None:
    parameter.unsharded_accumulated_grad = held and _unwrapped(held, _whole_of(group, parameter))


def _whole_of(group: Any, parameter: Any) -> Any:
    """Return a gathered parameter. FSDP makes a group's at their first gather, which this skips."""
    for each in () if hasattr(parameter, "_unsharded_param") else group.fsdp_params:
        each.reset_sharded_param()
        each.init_dtype_attrs(each.mp_policy)
        each._init_extensions()
        parts, ranks = each.all_gather_inputs, getattr(each.mesh_info, "shard_mesh_size", 1)
        sizes, dtypes = [part.numel() for part in parts], [part.dtype for part in parts]
        each.init_all_gather_outputs(sizes, dtypes, ranks, group.device)
        each.init_unsharded_param()
        each.free_unsharded_param()
    return parameter._unsharded_param
