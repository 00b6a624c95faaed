"""Walks from the loop's variables to each object that a step could change, and gives it a path.

A resumed script builds the same objects again, so a path finds the one that a change belongs to.
The walk follows attributes, entries, closures, and the globals that the script's functions name.
"""

import array
import enum
import functools
import pathlib
import queue
import random
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy
import ray

from raykeep.calls.handle import GroupHandle
from raykeep.calls.serialization import VersionRef
from raykeep.checkpoint.stateful import is_stateful
from raykeep.driver.variables import flow, parts, stamps
from raykeep.driver.variables.outside import ATOMS, attributes_of, is_file, is_outside
from raykeep.driver.variables.parts import Global, Lines, Part
from raykeep.driver.variables.paths import Path, refusal
from raykeep.state.mappings import Mappings
from raykeep.util.ownership import is_user_module

COLLECTIONS = list, set, deque, queue.Queue

_HEAP_TYPE = 1 << 9
_LONGEST, _FEW, _MOST_BRANCHES = 1000, 16, 1 << 13
# Never referred to by a path: they are stored by value, and holding one would keep its data alive.
_VALUES = (
    ray.ObjectRef,
    VersionRef,
    enum.Enum,
    numpy.generic,
    numpy.dtype,
    pathlib.PurePath,
    *weakref.ProxyTypes,
    CodeType,
)
_CONTAINERS = dict, list, tuple, set, frozenset, deque
_SEQUENCE_ITERATORS: tuple[type, ...] = type(iter([])), type(iter(()))
# What these packages change in their objects belongs to one launch, or is set for each call.
_SELF_CONTAINED = {"ray", "raykeep", "tokenizers"}
_HOLDERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.cached_property: ("func",),
}


@dataclass
class Place:
    value: Any
    path: Path
    branches: int  # about how many objects are its like, in the containers above it
    library: Any  # the outermost object of a library's that it is inside
    parts: list[Part] = field(default_factory=list)
    members: dict[str, Any] = field(default_factory=dict)

    @property
    def is_named(self) -> bool:
        """Say whether a change refers to it by its path. Other code has a name of its own."""
        if issubclass(cls := type(self.value), type):
            return "<locals>" in self.value.__qualname__
        return cls not in (BuiltinMethodType, ModuleType) and (
            cls is not FunctionType or bool(self.parts)
        )


@dataclass
class Limits:
    """Where a walk stops."""

    packages: Collection[str]  # which count as the script's own, even if they are installed
    is_closed: Callable[[Any], bool] = lambda value: False  # something else answers for it
    is_transient: Callable[[Path], bool] = lambda path: False
    by_value: Collection[int] = ()  # containers whose entries a resume may have replaced already
    watched: Collection[int] = ()  # looked into as the script's own are, whatever they hold
    trainers: set[str] = field(default_factory=set)  # libraries that have the loop

    def is_own_module(self, name: object) -> bool:
        package = str(name).partition(".")[0]
        if package in self.trainers:
            return False
        return package in self.packages or is_user_module(str(name))

    def may_have_the_loop(self, name: object) -> bool:
        return str(name).partition(".")[0] in self.trainers or self.is_own_module(name)

    def is_own(self, cls: type) -> bool:
        return bool(cls.__flags__ & _HEAP_TYPE) and self.is_own_module(cls.__module__)


class Graph:
    """`places` has each object that the `roots` lead to, by its id."""

    def __init__(self, roots: dict[str, Any], limits: Limits, names: Collection[str] = ()) -> None:
        """`names` are the attributes that the loop may take from a module among the roots."""
        self._limits, self._mappings = limits, Mappings()
        self._globals: dict[tuple[int, str], Global] = {}
        self._transient: dict[int, Any] = {}
        known = -1
        while known != len(self._transient):  # one may first have been reached by another path
            known = len(self._transient)
            self.places: dict[int, Place] = {}
            self._root = Place(None, (), 1, None, members=dict(roots))
            self._root.members |= self._globals_in(roots.values(), names)
            self._walk()
        del self._limits  # which may hold the script's frames

    def __contains__(self, value: Any) -> bool:
        if type(value) is Global:
            return (id(value.space), value.name) in self._globals
        return id(value) in self.places

    def at(self, path: Path) -> Place | None:
        place: Place | None = self._root
        for label in path:
            if place is None or label not in place.members:
                return None
            place = self.places.get(id(place.members[label]))
        return place

    def _walk(self) -> None:
        pending = deque([self._root])
        while pending:
            above = pending.popleft()
            members = list(above.members.items())
            is_wide = len(members) >= _FEW and issubclass(type(above.value), _CONTAINERS)
            branches = above.branches * (len(members) if is_wide else 1)
            for label, value in members:
                cls = type(value)
                if cls in ATOMS or issubclass(cls, _VALUES) or (cls is tuple and not value):
                    del above.members[label]
                    continue
                path = (label,) if cls is Global else (*above.path, label)
                if self._limits.is_transient(path):
                    self._transient[id(value)] = value
                if id(value) in self.places:
                    continue
                if cls is Global:
                    self._root.members[label] = value
                place = self.places[id(value)] = Place(value, path, branches, above.library)
                if id(value) not in self._transient and not self._limits.is_closed(value):
                    try:
                        self._look_into(place)
                    except Exception as error:
                        raise refusal(path, error) from error
                    pending.append(place)

    def _look_into(self, place: Place) -> None:
        value, cls = place.value, type(place.value)
        if cls in (Global, CellType):
            place.parts = [parts.Variable(value)]
        elif cls in _HOLDERS:
            place.members = {f".{name}": getattr(value, name) for name in _HOLDERS[cls]}
        elif cls is FunctionType:
            self._look_into_function(place)
        elif issubclass(cls, type):
            if self._limits.is_own(value):
                place.parts = [parts.ClassAttributes(value)]
                place.members = {f".__bases__[{n}]": e for n, e in enumerate(value.__bases__)}
        elif cls is GroupHandle:
            place.members = {f"[{n}]": rank for n, rank in enumerate(value)}
        elif not issubclass(cls, ModuleType):
            place.parts = self._parts_of(place)
            if self._limits.is_own(cls):
                place.members, place.library = {".__class__": cls}, None
            elif id(value) in self._limits.watched:
                place.library = None
            elif cls.__module__ not in ("builtins", "collections", "types", "argparse"):
                place.library = value if place.library is None else place.library
            if cls is GeneratorType and (frame := value.gi_frame) is not None:
                place.members |= self._globals_of(value.gi_code, frame.f_globals)
        for part in place.parts:
            place.members |= part.members()

    def _look_into_function(self, place: Place) -> None:
        function, code = place.value, place.value.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        held = {name: parts.Variable(cell).read().get("") for name, cell in cells.items()}
        if not self._limits.is_own_module(function.__globals__.get("__name__")):
            place.members = {f".{n}": e for n, e in held.items() if type(e) is FunctionType}
            return  # of a decorator, only what it has wrapped
        names = flow.names_in(code)
        place.parts, place.library = [parts.Attributes(function)], None
        place.members = {
            f".{name}": cell
            for name, cell in cells.items()
            if not (name in names.collected and type(held[name]) in COLLECTIONS)
        }
        place.members |= {f".{n}": getattr(function, n) for n in ("__defaults__", "__kwdefaults__")}
        place.members |= self._globals_in(held.values(), names.mentioned)
        place.members |= self._globals_of(code, function.__globals__)

    def _globals_of(self, code: CodeType, space: dict[str, Any]) -> dict[str, Global]:
        if not self._limits.is_own_module(space.get("__name__")):
            return {}
        names = flow.names_in(code)
        collections = {name for name in names.collected if type(space.get(name)) in COLLECTIONS}
        read = sorted(names.of_globals - collections)
        found = dict(self._global(space, name) for name in read)
        return found | self._globals_in([space.get(name) for name in read], names.mentioned)

    def _globals_in(self, values: Any, names: Collection[str]) -> dict[str, Global]:
        """Return the variables of these names in the script's own modules among `values`."""
        found, pending, seen = dict[str, Global](), list(values), set[int]()
        while pending:
            if type(module := pending.pop()) is ModuleType and id(module) not in seen:
                seen.add(id(module))
                if self._limits.is_own_module(module.__name__):
                    shared = sorted(vars(module).keys() & names)
                    found |= dict(self._global(vars(module), name) for name in shared)
                    pending += [vars(module)[name] for name in shared]
        return found

    def _global(self, space: dict[str, Any], name: str) -> tuple[str, Global]:
        variable = self._globals.setdefault((id(space), name), Global(space, name))
        return f"{space.get('__name__')}:{name}", variable

    def _parts_of(self, place: Place) -> list[Part]:
        value, cls = place.value, type(place.value)
        if parts.adapter_for(value):
            return [parts.RandomState(value)]
        if stamps.is_tensor(value) or issubclass(cls, numpy.ndarray):
            is_read_only = isinstance(value, numpy.ndarray) and not value.flags.writeable
            if is_read_only or self._mappings.of(value):
                return []
            has_grad = getattr(value, "requires_grad", False)
            return [parts.Array(value), *[parts.Attributes(value)] * has_grad]
        if issubclass(cls, _CONTAINERS):
            has_attributes = cls.__dictoffset__ and cls.__module__ != "collections"
            return [self._container(place), *[parts.Attributes(value)] * bool(has_attributes)]
        if issubclass(cls, bytearray | array.array):
            return [parts.Buffer(value)]
        if cls is Lines:
            return [parts.FilePosition(value.file)]
        if id(value) not in self._limits.watched and is_outside(value, self._limits.is_own):
            return []
        if issubclass(cls, queue.Queue):
            return [parts.Waiting(value)]
        if is_file(value):
            return [parts.FilePosition(value)]
        if cls in _SEQUENCE_ITERATORS:
            return [parts.SequencePosition(value)]
        if parts.Count.place_of(value):
            return [parts.Count(value)]
        if is_opaque_iterator(value, self._limits):
            return [parts.HiddenPosition(value)]
        packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
        if (packages & _SELF_CONTAINED and not is_stateful(value)) or cls.__module__ == "typing":
            return []
        if "pandas" in packages or _has_native_state(value):
            return [parts.NativeState(value)]
        return [parts.Attributes(value)] if cls.__dictoffset__ or hasattr(cls, "__slots__") else []

    def _container(self, place: Place) -> Part:
        value = place.value
        is_many = len(value) > _LONGEST or id(value) in self._limits.by_value
        if not is_many and len(value) >= _FEW:
            is_many = place.branches * len(value) > _MOST_BRANCHES
        if isinstance(value, dict) and not is_many:
            return parts.Items(value)
        return parts.Container(value, deep=is_many)


def _has_native_state(value: Any) -> bool:
    setter = getattr(type(value), "__setstate__", None)
    if setter is None or isinstance(value, BaseException):
        return False
    if isinstance(value, random.Random):
        return not isinstance(value, random.SystemRandom)
    return not isinstance(setter, FunctionType) or not (
        type(value).__dictoffset__ or attributes_of(value)
    )


def is_opaque_iterator(value: Any, limits: Limits) -> bool:
    """Say whether it is an iterator that can be brought to its place only by reading it again."""
    cls = type(value)
    if not issubclass(cls, Iterator) or cls in _SEQUENCE_ITERATORS or parts.Count.place_of(value):
        return False
    return not (cls is Lines or cls.__module__ == "_io" or is_file(value) or limits.is_own(cls))
