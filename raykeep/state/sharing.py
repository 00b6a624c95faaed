"""Finds the plain objects that must be restored in place, because a copy would not do.

A transient loader, a hook or a thread may hold the very list or generator that is kept. Which
objects those are shows in their reference counts, which exceed what the kept state accounts for.
"""

import array
import inspect
import mmap
import sys
from collections import Counter, deque
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy

from raykeep.state import adapters, hooks
from raykeep.state.attributes import (
    ATOMS,
    CONTAINERS,
    ObjectKind,
    attributes_of,
    beyond_state_dict,
    has_own_state,
    is_plain_array,
    kept_attributes,
    kind_of,
    members_of,
    pickles_by_attributes,
)
from raykeep.state.transient import omitted, transient_names
from raykeep.state.user_code import is_user_code

_DEEPEST, _MOST_UNSHARED = 12, 4096
_OWN_REFERENCES = 2  # from the table of objects, and as the argument of `getrefcount`


def is_mapped_array(value: object) -> bool:
    """Say whether this is a `numpy.memmap` that shows its file, or a view of one."""
    while isinstance(value, numpy.ndarray) and isinstance(value.base, numpy.ndarray):
        value = value.base
    is_mapped = isinstance(value, numpy.memmap) and isinstance(value.base, mmap.mmap)
    return is_mapped and bool(value.filename) and value.mode != "c"  # type: ignore[attr-defined]


def is_helper(value: object) -> bool:
    """Say whether an object is of the user's class, or called as a function is."""
    cls = type(value)
    return is_user_code(cls) or (callable(value) and not cls.__module__.startswith("torch."))


def in_place_objects(actor: object) -> Iterator[tuple[str, Any, ObjectKind]]:
    """Yield the shared objects, the user's helpers and closures, and the tensors in those."""
    objects, paths, references = _reachable(actor)
    counts = {n: sys.getrefcount(objects[n]) - _OWN_REFERENCES for n in objects}
    unshared = 0
    for number, value in objects.items():
        is_shared = counts[number] > references[number]
        kind = kind_of(value) or _plain_kind(value, is_shared=is_shared)
        if kind is ObjectKind.OBJECT and not is_shared:
            unshared += 1
            kind = kind if unshared <= _MOST_UNSHARED else None  # the rest are a data set's rows
        if kind is not None:
            yield paths[number], value, kind


def _plain_kind(value: Any, *, is_shared: bool) -> ObjectKind | None:
    if isinstance(value, FunctionType):
        is_local = "<" in value.__qualname__ or value.__module__ == "__main__"
        return ObjectKind.FUNCTION if is_local and is_user_code(value) else None
    if adapters.registered_for(value) or inspect.isclass(value):
        return None
    if adapters.for_generator(value):
        return ObjectKind.GENERATOR
    if is_mapped_array(value):
        return ObjectKind.VIEW
    if is_plain_array(value):
        return ObjectKind.VIEW if is_shared else None
    if isinstance(value, CONTAINERS):
        return ObjectKind.CONTAINER if is_shared else None
    if pickles_by_attributes(type(value)) and (is_shared or is_helper(value)):
        return ObjectKind.OBJECT
    if not is_shared:
        return None
    cls: Any = type(value)
    is_default = cls.__new__ is object.__new__ and cls.__reduce_ex__ is object.__reduce_ex__
    if is_default and cls.__reduce__ is object.__reduce__ and is_user_code(cls):
        return ObjectKind.SETSTATE
    has_position = hasattr(cls, "__next__") or isinstance(value, array.array)
    return ObjectKind.UNRESTORABLE if has_position else None


def _reachable(actor: object) -> tuple[dict[int, Any], dict[int, str], Counter[int]]:
    """Return the objects by id, with each one's shortest path and how often the state holds it.

    It stops at an object that saves itself, whose `load_state_dict` must be given copies.
    """
    objects: dict[int, Any] = {}
    paths: dict[int, str] = {}
    references: Counter[int] = Counter()
    left_out, attributes = omitted(actor), attributes_of(actor)
    transient = {id(attributes.get(name)) for name in transient_names(actor)}
    roots = beyond_state_dict(actor) if has_own_state(actor) else kept_attributes(actor)
    pending = deque((name, each, 0) for name, each in (roots | hooks.tables_of(actor)).items())
    while pending:
        path, value, depth = pending.popleft()
        references[id(value)] += 1
        if type(value) in ATOMS or value is actor or id(value) in objects:
            continue
        objects[id(value)], paths[id(value)] = value, path
        members: Any = members_of(value, kind := kind_of(value), left_out)
        if isinstance(value, FunctionType) and is_user_code(value):
            cells = attributes_of(value).items()
            members = [(name, each) for name, each in cells if id(each) not in transient]
            references.subtract(id(each) for _, each in members)  # a cell is not pointed elsewhere
        elif kind is ObjectKind.STATEFUL:
            members = beyond_state_dict(value).items()
        elif hooks.is_hook_table(path.rpartition(".")[2], value):
            members = enumerate(value.values())  # their ids depend on the process
        if depth < _DEEPEST and not adapters.registered_for(value):
            depth += kind is not ObjectKind.MODULE
            pending.extend((f"{path}.{name}", each, depth) for name, each in members)
    return objects, paths, references
