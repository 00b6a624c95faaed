"""Rebuilds each object of a captured state. The skeleton's pickle calls the functions here."""

import importlib
import os
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import numpy

from raykeep.check.plan import GONE, Plan
from raykeep.checkpoint.sharded import is_dtensor
from raykeep.errors import RaykeepError
from raykeep.state import adapters, fsdp, held_gradients, hooks
from raykeep.state.attributes import assign, attributes_of, remove
from raykeep.state.blocks import Blocks, bytes_of_array, no_longer_built
from raykeep.state.hooks import HookChanges, Hooks
from raykeep.state.left_out import LeftOut
from raykeep.state.mappings import Mappings
from raykeep.util import pickling


class Members(NamedTuple):
    """The attributes of an object that is restored in place."""

    kept: dict[str, Any]
    present: list[str] | None  # the names of all, kept or not
    unchanged: list[str]  # the numbers and text that are as they were built
    removed: list[str] | None = None  # since it was built
    hooks: HookChanges | None = None
    cls: type | None = None  # if a call has given it another, as a parametrization does


class OtherSize(Exception):
    """The file that it names can no longer be mapped as a call had mapped it."""


class View(NamedTuple):
    block: Any  # a key; or a key or an array, with an offset and a size in it
    dtype: Any
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


@dataclass
class Restoring:
    actor: Any
    loaded: Blocks
    plan: Plan | None = None  # of a trial, in which nothing that is alive may change
    afterwards: list[Callable[[], object]] = field(default_factory=list)
    own_states: list[tuple[Any, Any, LeftOut | None]] = field(default_factory=list)
    generators: Mapping[str, Any] = field(default_factory=dict)  # their states, by key
    without_graphs: list[Any] = field(default_factory=list)
    moved_shards: bool = False

    def __post_init__(self) -> None:
        # Held, as filling one object may drop another that the skeleton names later.
        self._held = list(self.loaded.live_objects.alive())
        self.live = {id(value): each for each, value in self._held}
        self.is_trial = self.plan is not None

    def is_spared(self, value: Any) -> bool:
        return self.is_trial and (id(value) in self.live or value is self.actor)

    def set(self, value: Any, attributes: Mapping[str, Any], gone: Iterable[str] = ()) -> None:
        if self.plan is not None:
            self.plan.write(value, dict.fromkeys(gone, GONE) | dict(attributes))
        if not self.is_spared(value):
            for name in attributes_of(value).keys() & gone if gone else ():
                remove(value, name)
            assign(value, attributes)

    def set_hooks(self, value: Any, built: Hooks, changed: HookChanges) -> None:
        if self.plan is None or not self.is_spared(value):
            hooks.restore(value, built, changed)
        elif changed:
            found = hooks.as_restored(value, built, changed).items()
            self.plan.write(value, {name: OrderedDict(each) for name, each in found})

    def holder_at(self, key: str) -> Any:
        surroundings = self.loaded.live_objects.surroundings
        return surroundings and surroundings.scopes.place(key)[0]


_restoring: ContextVar[Restoring] = ContextVar("raykeep_restoring")


@contextmanager
def current(job: Restoring) -> Iterator[Restoring]:
    token = _restoring.set(job)
    try:
        yield job
    finally:
        _restoring.reset(token)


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

    if not isinstance(view.block, str):
        root, start, size = view.block
        storage = torch.from_numpy(_bytes_of(root)[start : start + size]).untyped_storage()
    elif (recut := _restoring.get().loaded.recut) and view.block in recut.blocks:
        return recut.successor(view.block, view.offset, view.shape)
    elif (whole := _restoring.get().loaded.tensors.get(view.block)) is not None:
        if tuple(whole.shape) != view.shape:
            raise RaykeepError(f"{view.block} is now sharded, but the checkpoint has a view of it")
        return whole.detach()
    else:
        storage = _memory(view.block).untyped_storage()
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


def with_a_lost_graph(tensor: Any) -> Any:
    """It is marked last of all, as a `load_state_dict` may copy it, which needs a leaf."""
    _restoring.get().without_graphs.append(tensor)
    return tensor


def set_tensor(tensor: Any, state: tuple[View | None, bool, Any, Members]) -> None:
    view, requires_grad, grad, attributes = state
    if (job := _restoring.get()).is_spared(tensor):
        job.set(
            tensor, {"requires_grad": requires_grad or GONE, "grad": GONE if grad is None else grad}
        )
        set_attributes(tensor, (attributes, None))
        return
    if id(tensor) in job.live and job.loaded.stays_as_built(tensor):
        view = None if view and _is_of_a_file(view) else view
    if job.loaded.recut and job.loaded.recut.has(tensor):
        view = grad = None
    if not tensor.is_leaf:
        if view is not None:
            _point_at(tensor, view)
        return
    tensor.grad = None
    tensor.requires_grad_(False)
    if view is not None:
        _point_at(tensor, view)
    tensor.requires_grad_(requires_grad)
    held_gradients.set_gradient(tensor, grad)
    set_attributes(tensor, (attributes, None))


def _is_of_a_file(view: View) -> bool:
    """Say whether a tensor still lay where it was built, and not in memory of its own."""
    return not isinstance(view.block, str) or _restoring.get().loaded.blocks[view.block].unmoved


def set_attributes(value: Any, state: tuple[Members, tuple[Any] | None]) -> None:
    job, (members, extra) = _restoring.get(), state
    kept, built, gone = members.kept, job.live.get(id(value)), set(members.removed or ())
    if job.loaded.resized and built is not None:
        kept = {name: member for name, member in kept.items() if name not in members.unchanged}
        gone = set()
    elif members.present is not None:
        absent = attributes_of(value).keys() - {*members.present}
        # What only the present code builds stays.
        gone |= {name for name in absent if built is None or name not in built.members}
    job.set(value, kept, () if isinstance(value, FunctionType) else gone)
    if members.hooks is not None:
        job.set_hooks(value, built.hooks if built else {}, members.hooks)
        if built is not None and job.plan is not None:
            job.plan.write(value, {"__class__": members.cls or built.cls})
        elif built is not None and type(value) is not (cls := members.cls or built.cls):
            object.__setattr__(value, "__class__", cls)
    if extra is not None:
        job.afterwards.append(lambda: value.set_extra_state(extra[0]))


def sharing(cls: Any, name: str) -> Any:
    """Return a new instance whose `__dict__` is the class attribute `name`."""
    new, plan = object.__new__(cls), _restoring.get().plan
    if plan is None:
        object.__setattr__(new, "__dict__", getattr(cls, name))
    else:
        plan.shared_dicts[id(new)] = getattr(cls, name)
    return new


def built_or_new(
    key: str | None, cls: Any, unchanged: bool, settings: dict[str, Any] | None = None
) -> Any:
    """Return the object to fill. At another size, one that is `unchanged` stays as it was built."""
    job = _restoring.get()
    built = job.loaded.live_objects.find(key)
    is_spared = job.is_trial or (job.loaded.resized and unchanged)
    is_built = type(built).__qualname__ == cls.__qualname__
    if is_built and not is_spared:
        return built
    new = cls.__new__(cls)
    if is_built and job.plan is not None:
        job.plan.stands_for(new, built)
    if isinstance(new, deque):
        deque.__init__(new, **settings or {})
    elif isinstance(new, defaultdict):
        new.default_factory = (settings or {})["default_factory"]
    return new


def fill(container: Any, state: tuple[list[Any], dict[str, Any]]) -> None:
    items, attributes = state
    assign(container, attributes)
    if isinstance(container, bytearray):  # which cannot change its length while it is viewed
        container[:] = bytes(items)
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in items:
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def keyed_by_id(empty: Any, pairs: list[tuple[Any, Any]]) -> Any:
    empty.update((id(key), member) for key, member in pairs)
    return empty


def set_with_attributes(value: Any, state: tuple[Any, dict[str, Any]]) -> None:
    if state[0] is not None:
        value.__setstate__(state[0])
    assign(value, state[1])


def built_or_saved(key: str, saved: Any) -> Any:
    """Return the object that was built, if there is one. No call had changed it."""
    built = _restoring.get().loaded.live_objects.find(key)
    return built if type(built) is type(saved) else saved


def built_view(key: str, saved: Any) -> Any:
    """Return the view that was built, if it is of the same memory as the saved one."""
    built = _restoring.get().loaded.live_objects.find(key)
    return built if _is_same_view(built, saved) else saved


def built_mapping(key: str, path: str, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Return the array that was built over this file, if that is read anew or is the saved one."""
    loaded = _restoring.get().loaded
    built = loaded.live_objects.find(key)
    if (found := loaded.mappings.of(built)) is None or found.path != path:
        return make(*arguments)
    if _restoring.get().is_trial or loaded.stays_as_built(built):
        return built
    saved = make(*arguments)
    same = type(built), built.dtype, built.shape, built.strides, found.offset
    now = Mappings().of(saved)
    is_the_same = now and same == (type(saved), saved.dtype, saved.shape, saved.strides, now.offset)
    return built if is_the_same else saved


def memory_map(name: str, size: int, dtype: Any, mode: Any, offset: int, *form: Any) -> Any:
    """Map a file again, which had `size` bytes. NumPy would lengthen one that is too short."""
    if _restoring.get().is_trial and mode != "r":
        mode = "c"
    now, needed = Path(name).stat().st_size, offset + numpy.prod(form[0]) * dtype.itemsize
    is_other_data = mode == "r" or os.path.realpath(name) in _restoring.get().loaded.read_anew
    # What lies before an offset is a header, which may now give another shape.
    if now < needed or (is_other_data and offset and now != size):
        raise OtherSize(name)
    return numpy.memmap(name, dtype, mode, offset, *form)


def _memory(key: str) -> Any:
    loaded = _restoring.get().loaded
    if (memory := loaded.memory[key]) is None:
        raise OtherSize((loaded.blocks[key].file or [key])[0])
    return memory


def _is_same_view(one: Any, other: Any) -> bool:
    return type(one) is type(other) and one.__array_interface__ == other.__array_interface__


def generator(key: str, saved: Any) -> Any:
    """Give the random generator that was built the state of the saved one."""
    job = _restoring.get()
    built, adapter = job.loaded.live_objects.find(key), adapters.for_generator(saved)
    if type(built) is not type(saved) or not adapter or not adapter.load_into:
        return saved
    if job.plan is not None:
        job.plan.stands_for(saved, built)
        return saved
    adapter.load_into(built, adapter.save(saved))
    return built


def cell() -> CellType:
    return CellType()


def set_cell(target: CellType, state: tuple[Any]) -> None:
    (target.cell_contents,) = state


def function(module: str, code: CodeType, closure: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(code, vars(importlib.import_module(module)), closure=closure)


def script_function(key: str, code: CodeType, closure: tuple[CellType, ...] | None) -> FunctionType:
    variables = _restoring.get().holder_at(key) or {"__name__": "__main__"}
    return FunctionType(code, variables, closure=closure)


def set_function(function: FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    details, named = state
    for name, each in details.items():
        setattr(function, name, each)
    function.__globals__.update({n: e for n, e in named.items() if n not in function.__globals__})


def local_class(key: str, by_value: bytes) -> Any:
    return _restoring.get().holder_at(key) or pickling.loads(by_value)


def compiled(compiler: type, options: dict[str, Any], original: Any) -> Any:
    return compiler(**options)(original)


def set_own_state(value: Any, state: tuple[Any, dict[str, Any], LeftOut | None]) -> None:
    job, (own, more, left_out) = _restoring.get(), state
    job.set(value, more)
    job.own_states.append((value, own, left_out))


def set_registered(value: Any, state: tuple[str, Any]) -> None:
    load_into = adapters.named(state[0]).load_into
    if load_into is None:
        raise RaykeepError(f"{state[0]} was saved to be restored in place, which needs `load_into`")
    _restoring.get().afterwards.append(lambda: load_into(value, state[1]))


def from_registered(name: str, state: Any) -> Any:
    if (load := adapters.named(name).load) is None:
        raise RaykeepError(f"{name} was saved to be made anew, which needs `load`")
    return load(state)


def array(key: str, dtype: Any, shape: Any, strides: Any, writeable: bool) -> Any:
    job = _restoring.get().loaded
    if job.stays_as_built(home := job.live_objects.find(job.blocks[key].home)):
        return home
    result = array_view(key, 0, dtype, shape, strides, writeable)
    return home if _is_same_view(home, result) else result


def _bytes_of(root: Any) -> Any:
    memory = _memory(root) if isinstance(root, str) else bytes_of_array(root)
    return memory if isinstance(memory, numpy.ndarray) else memory.numpy()


def array_view(
    root: Any,
    offset: int,
    dtype: Any,
    shape: Any,
    strides: Any,
    writeable: bool,
    cls: Any = numpy.ndarray,
) -> Any:
    """Rebuild an array over `root`, which is the key of a block or another array."""
    memory = _bytes_of(root)
    view: Any = numpy.ndarray.__new__(cls, shape, dtype, memory, offset, strides)
    view.flags.writeable = writeable and memory.flags.writeable
    return view
