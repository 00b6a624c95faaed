"""Chooses the way to describe each kind of object.

It goes by what Python itself shows of an object: its `__dict__`, its slots, its reduction, and
`gc.get_referents`. The cost does not grow with the size of a tensor.
"""

import gc
import io
import marshal
from collections.abc import Callable, Iterable
from enum import Enum
from functools import partial
from itertools import islice
from types import (
    BuiltinMethodType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy

from raykeep.check.look import ATOMS, OPAQUE, Kind, Look, Slots, dict_of, is_variable
from raykeep.check.members import CONTAINERS, ENDS, bytes_of, of_array, of_tensor
from raykeep.util.imported import imported
from raykeep.util.log import ignored, ignoring
from raykeep.util.ownership import (
    Ownership,
    is_of_the_process,
    module_of,
)

_LARGEST_REDUCTION = 1 << 25
# Their native objects are large, and only their settings ever change.
_ONLY_SETTINGS = "tokenizers.", "sentencepiece.", "tiktoken.", "pyarrow."
_HASHES = "_hashlib.", "_blake2.", "xxhash."
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_PARTS: dict[Any, tuple[str, ...]] = {
    partial: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    MethodWrapperType: ("__self__",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Looker:
    def __init__(self, ownership: Ownership) -> None:
        self._ownership = ownership
        self._ways: dict[type, Callable[[Any], Look]] = {}
        self._too_large: set[type] = set()  # to reduce again

    def __call__(self, value: Any) -> Look:
        if (way := self._ways.get(cls := type(value))) is None:
            way = self._ways[cls] = self._way_for(cls)
        try:
            return way(value)
        except Exception as error:  # a thread has changed it, or its class is peculiar
            ignored(error)
            return OPAQUE

    def _way_for(self, cls: Any) -> Callable[[Any], Look]:
        torch = imported("torch")
        if issubclass(cls, type):
            return self._of_class
        if cls is FunctionType:
            return self._of_function
        if issubclass(cls, Enum):
            return _of_member if self._ownership.owns(cls) else lambda _: OPAQUE
        if cls.__name__ == "_lru_cache_wrapper":
            return self._of_cache
        if inside := _INSIDES.get(f"{module_of(cls)}{cls.__name__}"):
            return lambda value: Look(Kind.OBJECT, None, inside(value))
        if issubclass(cls, ModuleType):
            return lambda value: self._of_library(value, value.__name__)
        if is_of_the_process(cls) or (module_of(cls), cls.__name__) == ("_csv.", "writer"):
            return lambda _: OPAQUE
        if cls in _PARTS:
            return lambda value: Look(
                Kind.OBJECT, None, {n: getattr(value, n) for n in _PARTS[cls]}
            )
        if issubclass(cls, io.IOBase):
            return _of_file
        if cls is GeneratorType:
            return _of_generator
        if torch is not None and issubclass(cls, torch.Tensor):
            return of_tensor
        if issubclass(cls, numpy.ndarray):
            return of_array
        members = [
            (name, each)
            for base in cls.__mro__
            if "__slots__" in vars(base)
            for name, each in vars(base).items()
            if type(each) is MemberDescriptorType
        ]
        attributes = partial(self._attributes, members, self._ownership.owns(cls))
        for base, way in CONTAINERS:
            if issubclass(cls, base):
                is_plain = module_of(cls) in ("builtins.", "collections.")
                return way if is_plain else partial(_with_attributes, way, attributes)
        is_python = (
            b.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE for b in cls.__mro__
        )
        has_no_more = cls.__new__ is object.__new__ or type(cls.__new__) is not BuiltinMethodType
        if (sum(is_python) == len(cls.__mro__) - 1 and has_no_more) or module_of(cls) == "types.":
            return lambda value: Look(Kind.OBJECT, None, attributes(value))
        return partial(_with_attributes, self._of_native, attributes)

    def _attributes(self, members: list[tuple[str, Any]], is_own: bool, value: Any) -> Slots:
        found = dict(dict_of(value) or ())
        for name, member in members:
            with ignoring(AttributeError):
                found[name] = member.__get__(value)
        if is_own:
            found["__class__"] = type(value)
        return found

    def _of_class(self, cls: type) -> Look:
        if not self._ownership.owns(cls):
            return self._of_library(cls, cls.__qualname__)
        if issubclass(cls, Enum):
            return Look(Kind.SCOPE, cls.__qualname__, dict(cls.__members__))
        found = {n: e for n, e in vars(cls).items() if is_variable(n) or callable(e)}
        bases = {f"__base {n}": each for n, each in enumerate((*cls.__bases__, type(cls)))}
        return Look(Kind.SCOPE, cls.__qualname__, found | bases)

    def _of_function(self, function: FunctionType) -> Look:
        code, found = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with ignoring(ValueError):  # not assigned yet
                found[name] = cell.cell_contents
        if not self._ownership.owns(function):  # a decorator's wrapper leads to what it wraps
            wrapped = {n: each for n, each in found.items() if type(each) is FunctionType}
            return Look(Kind.OBJECT, code.co_name, wrapped)
        names = reversed(code.co_varnames[: code.co_argcount])
        found |= zip(names, reversed(function.__defaults__ or ()), strict=False)
        found |= (function.__kwdefaults__ or {}) | vars(function)
        return Look(Kind.SCOPE, code.co_name, found | {"__globals__": function.__globals__})

    def _of_library(self, scope: Any, name: str) -> Look:
        """Of a library's module or class it sees only the user's functions that are patched in."""
        owns, found = self._ownership.owns, vars(scope).items()
        patched = {n: e for n, e in found if type(e) is FunctionType and owns(e)}
        is_own = isinstance(scope, ModuleType) and owns(scope)  # whose globals are walked anyway
        package = name if isinstance(scope, ModuleType) else module_of(scope)
        is_own |= package.partition(".")[0] == "raykeep"
        return Look(Kind.OPAQUE, name, {}) if is_own else Look(Kind.SCOPE, name, patched)

    def _of_cache(self, cache: Any) -> Look:
        function, info = cache.__wrapped__, cache.cache_info()
        if type(function) is not FunctionType or not self._ownership.owns(function):
            return OPAQUE
        found = gc.get_referents(cache) if info.currsize <= ENDS else []
        if info.maxsize is None:  # its results are in a dict, and otherwise each follows its key
            found = [e for each in found if each is not vars(cache) for e in _values(each)]
        results = (each for each in found if not callable(each) or hasattr(each, "__next__"))
        slots = {
            f"<{n}>": each
            for n, each in enumerate(results)
            if type(each) is not dict or info.maxsize is None
        }
        return Look(Kind.CACHE, info.misses, slots | {"__wrapped__": function})

    def _of_native(self, value: Any) -> Look:
        cls = type(value)
        own = value.hexdigest() if module_of(cls).startswith(_HASHES) else None
        if (
            own is None
            and cls not in self._too_large
            and not module_of(cls).startswith(_ONLY_SETTINGS)
        ):
            with ignoring(Exception):
                own = marshal.dumps(_flattened(value, set(), is_top=True), 2)
            if own is not None and len(own) > _LARGEST_REDUCTION:
                self._too_large.add(cls)
                own = None
        attributes = dict_of(value)
        held = (e for e in gc.get_referents(value) if e is not attributes and e is not cls)
        if attributes:  # whose values may be listed in its place
            held = (e for e in held if not any(e is each for each in attributes.values()))
        slots = {f"<{n}>": e for n, e in enumerate(islice(held, ENDS)) if type(e) not in ATOMS}
        return Look(Kind.NATIVE, own and hash(own), slots)


def _values(value: Any) -> Iterable[Any]:
    return value.values() if type(value) is dict else ()


def _of_member(member: Any) -> Look:
    return Look(Kind.OBJECT, member.name, {n: e for n, e in vars(member).items() if n[0] != "_"})


def _of_database(connection: Any) -> Slots:
    is_in_memory = not connection.execute("pragma database_list").fetchone()[2]
    return {"total_changes": is_in_memory and connection.total_changes}


# What can be the user's state in objects that are otherwise of one process.
_INSIDES: dict[str, Callable[[Any], Slots]] = {
    "_thread._local": lambda local: dict(vars(local)),
    "_contextvars.ContextVar": lambda variable: {"value": variable.get(None)},
    "weakref.WeakKeyDictionary": lambda table: {f"<{n}>": e for n, e in enumerate(table.values())},
    "asyncio.queues.Queue": lambda queue: {"<items>": queue._queue},
    "multiprocessing.sharedctypes.Synchronized": lambda shared: {"value": shared.value},
    "sqlite3.Connection": _of_database,
}


def _with_attributes(way: Any, attributes: Callable[[Any], Slots], value: Any) -> Look:
    look: Look = way(value)
    mark = "." * (look.kind is Kind.CONTAINER)  # so that an attribute is not taken for a key
    return look._replace(slots=look.slots | {mark + n: e for n, e in attributes(value).items()})


def _of_file(file: Any) -> Look:
    """The place in a file that is being read is state. One that is only written is a log."""
    if file.closed or not file.readable() or not file.seekable():
        return OPAQUE
    if set(getattr(file, "mode", "")) & set("wax"):
        return OPAQUE
    try:
        return Look(Kind.NATIVE, file.tell(), {})
    except OSError as error:  # a text file does not tell while it is being iterated over
        ignored(error)
        return Look(Kind.NATIVE, object(), {})


def _of_generator(generator: Any) -> Look:
    frame = generator.gi_frame
    held = gc.get_referents(generator if frame is None or not gc.get_referents(frame) else frame)
    slots = {f"<{n}>": each for n, each in enumerate(held + gc.get_referents(generator))}
    return Look(Kind.NATIVE, frame and frame.f_lasti, slots)


def _flattened(value: Any, inside: set[int], *, is_top: bool = False) -> Any:
    """Return the numbers and text in a native object's reduction."""
    cls, torch = type(value), imported("torch")
    if cls in ATOMS:
        return value
    if id(value) in inside or len(inside) > 6:
        return None
    inside = inside | {id(value)}
    if isinstance(value, numpy.ndarray):
        return None if value.dtype.hasobject else value.tobytes() if value.size < 1 << 12 else None
    if torch is not None and isinstance(value, torch.Tensor):
        return bytes_of(value) if value.numel() < 1 << 13 else None
    if cls in (list, tuple, dict):
        members = islice(value.values() if cls is dict else value, 1024 if len(inside) < 5 else 0)
        return [len(value), *(_flattened(each, inside) for each in members)]
    is_part = module_of(cls).startswith("numpy.") or hasattr(cls, "__next__") or cls is range
    if is_top or is_part:
        reduced = value.__reduce_ex__(2)
        parts = () if isinstance(reduced, str) else reduced[1:3]
        return [_flattened(each, inside) for each in parts if each is not dict_of(value)]
    return bytes(value[:_LARGEST_REDUCTION]) if cls is bytearray else None
