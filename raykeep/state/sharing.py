"""Finds the plain objects that must be restored in place, because a copy would not do.

A transient loader, a hook or a thread may hold the very list or generator that is kept. Which
objects those are shows in their reference counts, which exceed what the kept state accounts for.
"""

import array
import inspect
import mmap
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import islice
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
    dropped_by_pickle,
    has_own_state,
    is_plain_array,
    kept_attributes,
    kind_of,
    members_of,
    pickles_by_attributes,
    shared_dict_name,
)
from raykeep.state.transient import omitted, transient_names
from raykeep.util.ownership import is_a_namespace, is_of_the_process, is_user_code

_DEEPEST, _MOST_UNSHARED = 12, 4096
_DEEPEST_GENERATOR = 3  # in an object that saves itself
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


def in_place_objects(
    actor: object, variables: Callable[[], dict[str, Any]]
) -> Iterator[tuple[str, Any, ObjectKind]]:
    """Yield the shared objects, the user's helpers and closures, and the tensors in those.

    `variables` returns the globals and the like, whose objects count too.
    """
    search = _Search(actor)
    roots = beyond_state_dict(actor) if has_own_state(actor) else kept_attributes(actor)
    search.go_through(roots | hooks.tables_of(actor))
    del roots
    search.go_through(variables(), are_variables=True)
    if has_own_state(actor):
        search.saving_themselves.append(("", actor))
    search.add_generators()
    objects, paths, references = search.objects, search.paths, search.references
    counts = {n: sys.getrefcount(objects[n]) - _OWN_REFERENCES for n in objects}
    unshared = 0
    for number, value in objects.items():
        is_shared = counts[number] > references[number] or bool(shared_dict_name(value))
        kind = kind_of(value) or _plain_kind(value, is_shared=is_shared)
        is_its_own = kind in (ObjectKind.SETSTATE, ObjectKind.LOSSY)
        if is_its_own and "_hooks." in paths[number] and not is_helper(value):
            kind = ObjectKind.OBJECT  # PowerSGD's `__setstate__` would change its process group
        if kind is ObjectKind.OBJECT and not is_shared:
            unshared += 1
            kind = kind if unshared <= _MOST_UNSHARED else None  # the rest are a data set's rows
        if kind is not None:
            yield paths[number], value, kind


def _plain_kind(value: Any, *, is_shared: bool) -> ObjectKind | None:
    if isinstance(value, FunctionType):
        is_local = "<" in value.__qualname__ or value.__module__ == "__main__"
        return ObjectKind.FUNCTION if is_local and is_user_code(value) else None
    if adapters.registered_for(value) or inspect.isclass(value) or is_a_namespace(value):
        return None
    if adapters.for_generator(value):
        return ObjectKind.GENERATOR
    if is_mapped_array(value):
        return ObjectKind.VIEW
    if is_plain_array(value):
        return ObjectKind.VIEW if is_shared else None
    if isinstance(value, CONTAINERS):
        has_attributes = is_user_code(type(value)) and attributes_of(value)  # pickle may drop them
        return ObjectKind.CONTAINER if is_shared or has_attributes else None
    if pickles_by_attributes(type(value)) and (is_shared or is_helper(value)):
        return ObjectKind.OBJECT
    if dropped_by_pickle(value):
        return ObjectKind.LOSSY
    if not is_shared:
        return None
    cls: Any = type(value)
    is_default = cls.__new__ is object.__new__ and cls.__reduce_ex__ is object.__reduce_ex__
    if is_default and cls.__reduce__ is object.__reduce__ and not is_of_the_process(cls):
        return ObjectKind.SETSTATE
    has_position = hasattr(cls, "__next__") or isinstance(value, array.array)
    return ObjectKind.UNRESTORABLE if has_position else None


class _Search:
    """Collects objects by id, with each one's shortest path and how often the state holds it.

    It stops at an object that saves itself, whose `load_state_dict` must be given copies.
    """

    def __init__(self, actor: object) -> None:
        self.objects: dict[int, Any] = {}
        self.paths: dict[int, str] = {}
        self.references: Counter[int] = Counter()
        self.saving_themselves: list[tuple[str, Any]] = []
        self._actor, self._left_out, attributes = actor, omitted(actor), attributes_of(actor)
        self._transient = {id(attributes.get(name)) for name in transient_names(actor)}

    def go_through(self, roots: dict[str, Any], *, are_variables: bool = False) -> None:
        """A variable is saved only once it has changed, so until then it is an outside holder."""
        objects, references, earlier = self.objects, self.references, set(self.objects)
        if are_variables:  # but an iterator can only be replaced by a copy
            found = (each for each in roots.values() if not hasattr(type(each), "__next__"))
            references.subtract(id(each) for each in found if id(each) not in earlier)
            earlier |= self._transient
        pending = deque((name, each, 0) for name, each in roots.items())
        while pending:
            path, value, depth = pending.popleft()
            if type(value) in ATOMS or value is self._actor or id(value) in earlier:
                continue
            references[id(value)] += 1
            if id(value) in objects or (are_variables and is_of_the_process(type(value))):
                continue
            objects[id(value)], self.paths[id(value)] = value, path
            is_data_set = are_variables and isinstance(value, CONTAINERS)
            is_data_set = is_data_set and len(value) > _MOST_UNSHARED
            if depth < _DEEPEST and not adapters.registered_for(value) and not is_data_set:
                depth += (kind := kind_of(value)) is not ObjectKind.MODULE
                members = self._members(path, value, kind)
                pending.extend((f"{path}.{name}", each, depth) for name, each in members)

    def _members(self, path: str, value: Any, kind: ObjectKind | None) -> Any:
        if isinstance(value, FunctionType) and is_user_code(value):
            cells = attributes_of(value).items()
            members = [(name, each) for name, each in cells if id(each) not in self._transient]
            self.references.subtract(id(e) for _, e in members)  # a cell is not pointed elsewhere
            return members
        if kind is ObjectKind.STATEFUL:
            self.saving_themselves.append((f"{path}.", value))
            return beyond_state_dict(value).items()
        if hooks.is_hook_table(path.rpartition(".")[2], value):
            return enumerate(value.values())  # their ids depend on the process
        return members_of(value, kind, self._left_out)

    def add_generators(self) -> None:
        """Add the random generators in the objects that save themselves, which others may hold."""
        layer, self.saving_themselves = self.saving_themselves, []
        for _ in range(_DEEPEST_GENERATOR):
            inner = ((p, members_of(e, None, self._left_out)) for p, e in layer)
            layer = [
                (f"{path}{name}.", each)
                for path, members in inner
                for name, each in islice(members, _MOST_UNSHARED)
                if id(each) not in self._transient and not is_of_the_process(type(each))
            ][:_MOST_UNSHARED]
            for path, each in layer:
                if adapters.for_generator(each) and id(each) not in self.objects:
                    self.objects[id(each)], self.paths[id(each)] = each, path[:-1]
