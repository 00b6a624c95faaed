"""Walks an actor's kept attributes, and classifies the objects that it finds."""

import inspect
import sys
from collections import deque
from collections.abc import Iterator
from enum import Enum
from types import MemberDescriptorType
from typing import Any

import numpy
from ray.actor import ActorHandle

from raykeep.checkpoint.sharded import is_dtensor, is_sharded
from raykeep.checkpoint.stateful import is_stateful
from raykeep.state import fsdp

ATOMS = {type(None), bool, int, float, complex, str, bytes}
_MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
_OBJECT_DEPTH = 4  # how far to look into objects of unknown classes


class ObjectKind(Enum):
    """The kinds of object that a checkpoint restores in place."""

    TENSOR = "tensor"
    ARRAY = "array"
    MODULE = "module"
    ATTRIBUTES = "attributes"  # an optimizer or a learning-rate schedule
    STATEFUL = "stateful"
    PLAIN_ACTOR = "plain actor"
    PROCESS_GROUP = "channel"  # a process group or a device mesh


def is_stageable(value: object) -> bool:
    """Say whether this is a dense tensor that can go through the staging buffers."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return False
    from raykeep.checkpoint.tensors import why_not_stageable

    return not (why_not_stageable(value) or value.is_conj() or value.is_neg())


def is_plain_array(value: object) -> bool:
    return type(value) is numpy.ndarray and not value.dtype.hasobject and value.size > 0


def kind_of(value: Any) -> ObjectKind | None:
    if is_stageable(value) or is_sharded(value):
        return ObjectKind.TENSOR
    if fsdp.is_process_group(value):
        return ObjectKind.PROCESS_GROUP
    if is_plain_array(value):
        whole = not isinstance(value.base, numpy.ndarray) and value.flags.forc
        return ObjectKind.ARRAY if whole and value.flags.writeable else None
    if isinstance(value, ActorHandle):
        return ObjectKind.PLAIN_ACTOR
    if torch := sys.modules.get("torch"):
        if isinstance(value, torch.nn.Module):
            return ObjectKind.MODULE
        if isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
            return ObjectKind.ATTRIBUTES
    return ObjectKind.STATEFUL if is_stateful(value) else None


def attributes_of(value: Any) -> dict[str, Any]:
    slots = (
        name
        for cls in type(value).__mro__
        if "__slots__" in vars(cls)
        for name, member in vars(cls).items()
        if isinstance(member, MemberDescriptorType) and hasattr(value, name)
    )
    own = getattr(value, "__dict__", None) if type(value).__dictoffset__ else None
    found = dict(own if isinstance(own, dict) else {}) | {n: getattr(value, n) for n in slots}
    return {name: each for name, each in found.items() if not fsdp.is_internal(value, name)}


def transient_names(actor: object) -> set[str]:
    """Return the attributes that are not kept. A subclass adds to those of its parents."""
    declared = (vars(cls).get("transient", ()) for cls in type(actor).__mro__)
    return {name for names in declared for name in ([names] if isinstance(names, str) else names)}


def kept_attributes(actor: object) -> dict[str, Any]:
    transient = transient_names(actor)
    return {name: value for name, value in attributes_of(actor).items() if name not in transient}


def walk(actor: object) -> dict[int, tuple[str, Any, ObjectKind]]:
    """Find the objects that can be restored in place: by id, each with its shortest path."""
    found = {}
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
            members = ((n, each) for n, each in _members(value, kind) if type(each) not in ATOMS)
            pending.extend((f"{path}.{name}", member, depth) for name, member in members)
    return found


def _members(value: Any, kind: ObjectKind | None) -> Iterator[tuple[object, Any]]:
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
            if kind is ObjectKind.MODULE and name in _MODULE_MEMBERS:
                yield from member.items()
            else:
                yield name, member
