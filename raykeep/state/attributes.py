"""Walks an actor's kept attributes, and classifies the objects that it finds."""

import inspect
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cache
from types import FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy
from ray.actor import ActorHandle

from raykeep.checkpoint.sharded import is_dtensor, is_sharded
from raykeep.checkpoint.stateful import is_stateful
from raykeep.state import adapters, compiled, fsdp, held_gradients, hooks, libraries
from raykeep.state.transient import MODULE_MEMBERS, omitted, transient_names
from raykeep.state.user_code import cells_of, names_in, saved_names
from raykeep.util.imported import imported
from raykeep.util.log import ignored
from raykeep.util.ownership import by_class, is_a_namespace, is_of_the_process, is_user_code

ATOMS = {type(None), bool, int, float, complex, str, bytes}
LOCKS = type(threading.Lock()), type(threading.RLock())
CONTAINERS = list, dict, set, deque, bytearray
_OBJECT_DEPTH = 4  # how far to look into objects of unknown classes


class ObjectKind(Enum):
    """The kinds of object that a checkpoint restores in place."""

    TENSOR = "tensor"
    ARRAY = "array"
    MODULE = "module"
    ATTRIBUTES = "attributes"  # an optimizer, a learning-rate schedule, or FSDP1's handle
    STATEFUL = "stateful"
    PLAIN_ACTOR = "plain actor"
    PROCESS_GROUP = "channel"  # a process group or a device mesh
    REGISTERED = "registered"  # with `load_into`
    # These are ordinarily copied. `live_objects` says which are restored in place.
    CONTAINER = "container"
    VIEW = "view"  # of a NumPy array
    GENERATOR = "generator"
    OBJECT = "object"
    SETSTATE = "setstate"  # through its `__setstate__`
    UNRESTORABLE = "unrestorable"  # shared, but it can only be copied; so it must not change
    FUNCTION = "function"
    LOSSY = "lossy"  # its own pickling leaves attributes out, as a gymnasium environment's does


def is_stageable(value: object) -> bool:
    """Say whether this is a dense tensor that can go through the staging buffers."""
    torch = imported("torch")
    if torch is None or not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    from raykeep.checkpoint.tensors import why_not_stageable

    return not (why_not_stageable(value) or value.is_conj() or value.is_neg())


def is_plain_array(value: object) -> bool:
    return type(value) is numpy.ndarray and not value.dtype.hasobject and value.size > 0


def kind_of(value: Any) -> ObjectKind | None:
    if adapter := adapters.registered_for(value):
        return ObjectKind.REGISTERED if adapter.load_into else None
    if is_stageable(value) or is_sharded(value):
        return ObjectKind.TENSOR
    if fsdp.is_process_group(value):
        return ObjectKind.PROCESS_GROUP
    if is_plain_array(value):
        whole = not isinstance(value.base, numpy.ndarray) and value.flags.forc
        return ObjectKind.ARRAY if whole and value.flags.writeable else None
    if isinstance(value, ActorHandle):
        return ObjectKind.PLAIN_ACTOR
    if torch := imported("torch"):
        if isinstance(value, torch.nn.Module):
            return ObjectKind.MODULE
        if isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
            return ObjectKind.ATTRIBUTES
        if libraries.holds_flat_shards(type(value)):
            return ObjectKind.ATTRIBUTES
    return ObjectKind.STATEFUL if is_stateful(value) else None


def pickles_by_attributes(cls: type) -> bool:
    """Say whether an instance is no more than its attributes, as far as pickle is concerned."""
    special = "__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"
    is_default = all(getattr(cls, name, None) is getattr(object, name, None) for name in special)
    has_attributes = hasattr(cls, "__slots__") or bool(cls.__dictoffset__)
    return (is_default and has_attributes) or cls is SimpleNamespace


def dropped_by_pickle(value: Any) -> set[str]:
    """Name the attributes that an object's own pickling does not store as they are.

    Of a library's object it names none unless one is public, as the others are its caches.
    """
    cls: Any = type(value)
    is_python = cls.__new__ is object.__new__ and cls.__dictoffset__
    if not is_python or pickles_by_attributes(cls) or is_of_the_process(cls):
        return set()
    try:
        state = (*value.__reduce_ex__(5), None)[2]
    except Exception as error:
        ignored(error)
        return set()
    stored = state[0] if type(state) is tuple and len(state) == 2 else state  # with its slots
    stored = stored if isinstance(stored, dict) else {}
    found = {name for name, each in vars(value).items() if stored.get(name, ...) is not each}
    return found if is_user_code(cls) or any(name[0] != "_" for name in found) else set()


def attributes_of(value: Any) -> dict[str, Any]:
    if isinstance(value, FunctionType):
        return cells_of(value)
    slots = (
        name
        for cls in type(value).__mro__
        if "__slots__" in vars(cls)
        for name, member in vars(cls).items()
        if isinstance(member, MemberDescriptorType) and hasattr(value, name)
    )
    own = getattr(value, "__dict__", None) if type(value).__dictoffset__ else None
    found = dict(own if isinstance(own, dict) else {}) | {n: getattr(value, n) for n in slots}
    return libraries.without_internals(value, compiled.without_internals(value, found))


def assign(value: Any, attributes: Mapping[str, Any]) -> None:
    """Set attributes as `attributes_of` finds them, past any `__setattr__` or property."""
    of_fsdp = {}
    for name, member in attributes.items():
        if held_gradients.is_shown(name):
            of_fsdp[name] = member
        elif isinstance(value, FunctionType):
            cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
            if name in cells:
                cells[name].cell_contents = member
        elif isinstance(getattr(type(value), name, None), MemberDescriptorType):
            object.__setattr__(value, name, member)
        else:
            vars(value)[name] = member
    if of_fsdp:
        held_gradients.assign(value, of_fsdp)


def remove(value: Any, name: str) -> None:
    """Delete an attribute that `attributes_of` has found."""
    if held_gradients.is_shown(name):
        held_gradients.remove(value, name)
    else:
        object.__delattr__(value, name)


def attributes_but(value: Any, left_out: Mapping[int, set[Any]]) -> dict[str, Any]:
    """Return an object's attributes, less the transient ones that `omitted` has found."""
    transient = left_out.get(id(value), ())
    return {name: each for name, each in attributes_of(value).items() if name not in transient}


def kept_attributes(actor: object) -> dict[str, Any]:
    left_out = transient_names(actor) | hooks.tables_of(actor).keys()
    return {name: value for name, value in attributes_of(actor).items() if name not in left_out}


@by_class
def _dicts_of(cls: Any) -> list[str]:
    return [name for each in cls.__mro__ for name, v in vars(each).items() if type(v) is dict]


def shared_dict_name(value: Any) -> str | None:
    """Name the class attribute that is an object's `__dict__`, as it is of accelerate's states."""
    cls: Any = type(value)
    names = _dicts_of(cls) if cls.__dictoffset__ and cls.__new__ is object.__new__ else ()
    return next((n for n in names if getattr(cls, n, None) is vars(value)), None)


def has_own_state(actor: object) -> bool:
    """Say whether the actor's `state_dict` decides what is kept. One from torch does not."""
    return is_stateful(actor) and not _definer(type(actor)).__module__.startswith("torch.")


def _definer(cls: type) -> type:
    return next(each for each in cls.__mro__ if "state_dict" in vars(each))


def beyond_state_dict(value: object) -> dict[str, Any]:
    """Return the attributes that only subclasses mention, of the class that defines `state_dict`.

    The inherited method cannot know of them, so they are kept beside what it returns.
    """
    names = _names_beyond(type(value))  # type: ignore[arg-type]
    return {n: each for n, each in kept_attributes(value).items() if n in names} if names else {}


def may_be_saved(cls: Any, name: str) -> bool:
    """Say whether a checkpoint may hold an attribute of an object that saves itself."""
    names = saved_names(cls) if hasattr(cls, "state_dict") else None
    return names is None or name in names or name in _names_beyond(cls)


@cache
def _names_beyond(cls: type) -> set[str]:
    known = _definer(cls).__mro__
    return names_in(each for each in cls.__mro__ if each not in known) - names_in(known)


def walk(actor: object) -> dict[int, tuple[str, Any, ObjectKind]]:
    """Find the objects that can be restored in place: by id, each with its shortest path."""
    found, left_out = {}, omitted(actor)
    seen: dict[int, object] = {id(actor): actor}
    pending = deque((name, value, 0) for name, value in kept_attributes(actor).items())
    while pending:
        path, value, depth = pending.popleft()
        if type(value) in ATOMS or id(value) in seen:
            continue
        seen[id(value)] = value
        if (kind := kind_of(value)) is not None:
            found[id(value)] = (path, value, kind)
        if kind not in (ObjectKind.MODULE, ObjectKind.ATTRIBUTES):
            depth += not isinstance(value, dict | list | tuple | deque)
        if depth <= _OBJECT_DEPTH:
            members = members_of(value, kind, left_out)
            pending.extend((f"{path}.{name}", member, depth) for name, member in members)
    return found


def members_of(
    value: Any, kind: ObjectKind | None, left_out: Mapping[int, set[Any]]
) -> Iterator[tuple[object, Any]]:
    """Yield the objects that `value` holds, each with its name, but not those in `left_out`."""
    transient = set(left_out.get(id(value), ()))
    if kind is ObjectKind.MODULE and left_out:
        transient.update(*(left_out.get(id(vars(value).get(n)), ()) for n in MODULE_MEMBERS))
    for name, member in _members(value, kind):
        if type(member) not in ATOMS and name not in transient:
            yield name, member


def _members(value: Any, kind: ObjectKind | None) -> Iterator[tuple[object, Any]]:
    if is_a_namespace(value):
        return
    if isinstance(value, dict):
        for index, (key, member) in enumerate(dict.items(value)):
            yield key if type(key) in ATOMS else index, member
    elif isinstance(value, list | tuple | deque):
        yield from enumerate(value)
    elif isinstance(value, numpy.ndarray):
        yield "base", value.base
    elif is_dtensor(value):
        yield "device_mesh", value.device_mesh
    elif kind not in (ObjectKind.PLAIN_ACTOR, ObjectKind.PROCESS_GROUP) and not (
        inspect.isclass(value) or inspect.ismodule(value) or inspect.isroutine(value)
    ):
        for name, member in attributes_of(value).items():
            if kind is ObjectKind.MODULE and name in MODULE_MEMBERS:
                yield from member.items()
            else:
                yield name, member
