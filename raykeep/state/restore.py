"""Puts a captured state back into an actor. The skeleton's pickle calls the functions here."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MemberDescriptorType
from typing import Any, NamedTuple

import numpy

from raykeep.calls.serialization import Packed, unpack
from raykeep.checkpoint.sharded import is_dtensor
from raykeep.errors import RaykeepError
from raykeep.state import fsdp
from raykeep.state.attributes import attributes_of, kept_attributes
from raykeep.state.blocks import LoadedBlocks, bytes_of_array, no_longer_built

# The kept values, the names of all the attributes that were present, and of those as built.
Attributes = tuple[dict[str, Any], list[str] | None, list[str]]


class View(NamedTuple):
    block: str
    dtype: Any
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


@dataclass
class _Restoring:
    actor: Any
    loaded: LoadedBlocks
    afterwards: list[Callable[[], object]] = field(default_factory=list)
    moved_shards: bool = False


_restoring: ContextVar[_Restoring] = ContextVar("raykeep_restoring")


def restore(actor: Any, loaded: LoadedBlocks, skeleton: Packed) -> None:
    job, live_objects = _Restoring(actor, loaded), loaded.live_objects
    token = _restoring.set(job)
    try:
        own, state, built_then, unchanged = unpack(skeleton)
    finally:
        _restoring.reset(token)
    if job.moved_shards:
        for module in fsdp.fsdp_modules(value for _, value in live_objects.alive()):
            module._apply(lambda tensor: tensor, recurse=False)  # FSDP looks at them anew
    for action in job.afterwards:
        action()
    if own:
        actor.load_state_dict(state)
        return
    # What only the present code builds is not one that the actor deleted.
    for name in (
        kept_attributes(actor).keys() - state.keys() - (live_objects.attributes - {*built_then})
    ):
        object.__delattr__(actor, name)
    as_built = live_objects.attributes.intersection(unchanged) if loaded.resized else ()
    _assign(actor, {name: value for name, value in state.items() if name not in as_built})


def the_actor() -> Any:
    return _restoring.get().actor


def transient(name: str) -> Any:
    return getattr(the_actor(), name)


def live_object(key: str) -> Any:
    found = _restoring.get().loaded.live_objects.find(key)
    if found is None:
        raise no_longer_built(key)
    return found


def process_group(key: str) -> Any:
    loaded = _restoring.get().loaded
    return loaded.live_objects.find(key) if loaded.resized else live_object(key)


def from_local(local: Any, mesh: Any, placements: Any, shape: Any, stride: Any) -> Any:
    if mesh is None:
        return local
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)


def _tensor_over(view: View) -> Any:
    import torch

    if (whole := _restoring.get().loaded.tensors.get(view.block)) is not None:
        if tuple(whole.shape) != view.shape:
            raise RaykeepError(f"{view.block} is now sharded, but the checkpoint has a view of it")
        return whole.detach()
    storage = _restoring.get().loaded.memory[view.block].untyped_storage()
    empty = torch.empty(0, dtype=view.dtype, device=storage.device)
    return empty.set_(storage, view.offset, view.shape, view.stride)


def new_tensor(cls: Any, view: View) -> Any:
    import torch

    tensor = _tensor_over(view)
    if cls in (None, torch.Tensor) or is_dtensor(tensor):
        return tensor
    return torch.Tensor._make_subclass(cls, tensor)


def _point_at(tensor: Any, view: View) -> None:
    import torch

    contents = _tensor_over(view)
    if not is_dtensor(tensor):
        tensor.data = contents
    elif not fsdp.same_memory(tensor, contents):  # it had gone to another device or type
        vars(contents).update(vars(tensor))
        torch.utils.swap_tensors(tensor, contents)
        _restoring.get().moved_shards = True


def set_tensor(tensor: Any, state: tuple[View | None, bool, Any, Attributes]) -> None:
    view, requires_grad, grad, attributes = state
    if not tensor.is_leaf:
        if view is not None:
            _point_at(tensor, view)
        return
    tensor.grad = None
    tensor.requires_grad_(False)
    if view is not None:
        _point_at(tensor, view)
    tensor.requires_grad_(requires_grad)
    tensor.grad = grad
    set_attributes(tensor, (attributes, None))


def set_attributes(value: Any, state: tuple[Attributes, tuple[Any] | None]) -> None:
    (kept, present, unchanged), extra = state
    if _restoring.get().loaded.resized:
        kept = {name: member for name, member in kept.items() if name not in unchanged}
    elif present is not None:
        for name in attributes_of(value).keys() - {*present}:
            if not name.startswith("_"):
                object.__delattr__(value, name)
    _assign(value, kept)
    if extra is not None:
        _restoring.get().afterwards.append(lambda: value.set_extra_state(extra[0]))


def _assign(value: Any, attributes: dict[str, Any]) -> None:
    for name, member in attributes.items():
        if isinstance(getattr(type(value), name, None), MemberDescriptorType):
            object.__setattr__(value, name, member)
        else:
            vars(value)[name] = member


def set_own_state(value: Any, state: tuple[Any]) -> None:
    _restoring.get().afterwards.append(lambda: value.load_state_dict(state[0]))


def array(key: str, dtype: Any, shape: Any, strides: Any, writeable: bool) -> Any:
    job = _restoring.get().loaded
    result = array_view(key, 0, dtype, shape, strides, writeable)
    home = job.live_objects.find(job.blocks[key].home)
    if isinstance(home, numpy.ndarray) and home.__array_interface__ == result.__array_interface__:
        return home
    return result


def array_view(
    root: Any, offset: int, dtype: Any, shape: Any, strides: Any, writeable: bool
) -> Any:
    """Rebuild an array over `root`, which is the key of a block or another array."""
    memory = _restoring.get().loaded.memory[root] if isinstance(root, str) else bytes_of_array(root)
    if not isinstance(memory, numpy.ndarray):
        memory = memory.numpy()
    view: Any = numpy.ndarray(shape, dtype, memory, offset, strides)
    view.flags.writeable = writeable and memory.flags.writeable
    return view
