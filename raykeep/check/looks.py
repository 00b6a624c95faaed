"""Describes one object: a value of its own, and the objects in its slots.

It goes by what Python itself shows of an object: its `__dict__`, its slots, its reduction, and
`gc.get_referents`. The cost does not grow with the size of a tensor.
"""

import gc
import io
import marshal
from collections import deque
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
from typing import Any, NamedTuple

import numpy

from raykeep.imported import imported
from raykeep.log import ignored, ignoring
from raykeep.ownership import (
    Ownership,
    is_a_namespace,
    is_of_the_process,
    is_pythons_own,
    module_of,
)

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
Slots = dict[Any, Any]
_WHOLE, _ENDS, _LONGEST_HASHED = 512, 64, 100_000  # members of a container
_ELEMENTS, _LARGEST_REDUCTION = 256, 1 << 25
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


class Kind(Enum):
    OPAQUE = "it is not looked into"
    CONTAINER = "its slots are its members"
    OBJECT = "its slots are its attributes"
    SCOPE = "a module's globals, a class or a function of the user's"
    MEMORY = "a tensor or an array"
    CACHE = "a `functools.cache` of the user's, whose slots are what it holds"
    NATIVE = "it has state that no attribute shows, as a random generator has"


class Look(NamedTuple):
    kind: Kind
    own: Any  # what can be compared with ==
    slots: Slots


_OPAQUE = Look(Kind.OPAQUE, None, {})


def dict_of(value: Any) -> dict[str, Any] | None:
    """Return an object's `__dict__`, past any `__getattr__`."""
    if type(value).__dictoffset__:
        with ignoring(AttributeError, TypeError):
            found = object.__getattribute__(value, "__dict__")
            return found if isinstance(found, dict) else None
    return None


def local_part(tensor: Any) -> Any:
    own = vars(tensor)
    return own.get("_local_tensor", tensor) if own else tensor


def address_of(value: Any) -> int:
    if isinstance(value, numpy.ndarray):
        return int(value.__array_interface__["data"][0])
    with ignoring(RuntimeError):  # it is sparse, or a subclass with no memory of its own
        return int(local_part(value).data_ptr())
    return 0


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
            return _OPAQUE

    def _way_for(self, cls: Any) -> Callable[[Any], Look]:
        torch = imported("torch")
        if issubclass(cls, type):
            return self._of_class
        if cls is FunctionType:
            return self._of_function
        if issubclass(cls, Enum):
            return _of_member if self._ownership.owns(cls) else lambda _: _OPAQUE
        if cls.__name__ == "_lru_cache_wrapper":
            return self._of_cache
        if inside := _INSIDES.get(f"{module_of(cls)}{cls.__name__}"):
            return lambda value: Look(Kind.OBJECT, None, inside(value))
        if issubclass(cls, ModuleType):
            return lambda value: self._of_library(value, value.__name__)
        if is_of_the_process(cls) or (module_of(cls), cls.__name__) == ("_csv.", "writer"):
            return lambda _: _OPAQUE
        if cls in _PARTS:
            return lambda value: Look(
                Kind.OBJECT, None, {n: getattr(value, n) for n in _PARTS[cls]}
            )
        if issubclass(cls, io.IOBase):
            return _of_file
        if cls is GeneratorType:
            return _of_generator
        if torch is not None and issubclass(cls, torch.Tensor):
            return _of_tensor
        if issubclass(cls, numpy.ndarray):
            return _of_array
        members = [
            (name, each)
            for base in cls.__mro__
            if "__slots__" in vars(base)
            for name, each in vars(base).items()
            if type(each) is MemberDescriptorType
        ]
        attributes = partial(self._attributes, members, self._ownership.owns(cls))
        for base, way in _CONTAINERS:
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
        found = {n: e for n, e in vars(cls).items() if _is_variable(n) or callable(e)}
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
            return _OPAQUE
        found = gc.get_referents(cache) if info.currsize <= _ENDS else []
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
        slots = {f"<{n}>": e for n, e in enumerate(islice(held, _ENDS)) if type(e) not in ATOMS}
        return Look(Kind.NATIVE, own and hash(own), slots)


def _is_variable(name: Any) -> bool:
    return type(name) is str and not is_pythons_own(name)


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


def _chosen(size: int) -> list[int]:
    return sorted({*range(_ENDS), *range(0, size, size // _ENDS), *range(size - _ENDS, size)})


def _summary(*columns: Any) -> int | None:
    """Hash the numbers and text among a large container's members."""
    if len(columns[0]) > _LONGEST_HASHED:
        return None
    atoms = [[each if type(each) in ATOMS else None for each in column] for column in columns]
    return hash(marshal.dumps(atoms, 2))


def _of_sequence(value: Any) -> Look:
    base = next(each for each in (list, tuple, deque) if isinstance(value, each))
    members = value if type(value) is base is not deque else list(base.__iter__(value))
    if (size := len(members)) <= _WHOLE:
        return Look(Kind.CONTAINER, size, dict(enumerate(members)))
    kinds = dict(zip(map(type, members), range(_LONGEST_HASHED), strict=False))  # one of each
    chosen = sorted({*_chosen(size), *kinds.values()})
    return Look(Kind.CONTAINER, (size, _summary(members)), {n: members[n] for n in chosen})


def _of_dict(value: Any) -> Look:
    if type(value) is dict and "__builtins__" in value and "__name__" in value:
        found = {name: each for name, each in value.items() if _is_variable(name)}
        return Look(Kind.SCOPE, value["__name__"], found)
    if is_a_namespace(value):
        return _OPAQUE
    size = dict.__len__(value)
    # An `OrderedDict` has an order of its own.
    keys = list(value) if type(value).__module__ == "collections" else list(dict.keys(value))
    own: Any = None
    if size > _WHOLE:
        own, keys = _summary(keys, dict.values(value)), [keys[n] for n in _chosen(size)]
    slots: Slots = {}
    for n, key in enumerate(keys):
        member = dict.__getitem__(value, key)
        # The number of a hook depends on the process.
        if type(key) is str or (type(key) in ATOMS and key == key and not callable(member)):
            slots[key] = member
        else:
            slots |= {f"<{n}>": member} | ({} if type(key) is int else {f"<key {n}>": key})
    return Look(Kind.CONTAINER, (size, own, tuple(slots)), slots)


def _of_set(value: Any) -> Look:
    members = list(value) if len(value) <= _LONGEST_HASHED else []
    atoms = frozenset(each for each in members if type(each) in ATOMS and each == each)
    objects = islice(sorted((e for e in members if type(e) not in ATOMS), key=id), _ENDS)
    slots = {f"<member {n}>": each for n, each in enumerate(objects)}
    return Look(Kind.CONTAINER, (len(value), atoms if len(atoms) <= _WHOLE else hash(atoms)), slots)


_CONTAINERS: tuple[tuple[Any, Callable[[Any], Look]], ...] = (
    (dict, _of_dict),
    (list | tuple | deque, _of_sequence),
    (set | frozenset, _of_set),
)


def _of_file(file: Any) -> Look:
    """The place in a file that is being read is state. One that is only written is a log."""
    if file.closed or not file.readable() or not file.seekable():
        return _OPAQUE
    if set(getattr(file, "mode", "")) & set("wax"):
        return _OPAQUE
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


def _sample(array: Any) -> bytes:
    return bytes(numpy.asarray(array).flat[:: array.size // _ELEMENTS | 1].tobytes())


def _of_array(array: Any) -> Look:
    if array.dtype.hasobject:
        return _of_sequence(list(islice(array.flat, _LONGEST_HASHED)))
    own = {} if module_of(type(array)).startswith("numpy.") else dict(dict_of(array) or {})
    is_a_file = getattr(array, "mode", None) == "r"
    return Look(Kind.MEMORY, (array.dtype, array.shape, None if is_a_file else _sample(array)), own)


def _of_tensor(tensor: Any) -> Look:
    torch, local, sample, slots = imported("torch"), local_part(tensor), None, dict(vars(tensor))
    with ignoring(RuntimeError, TypeError, ValueError):  # it has no plain memory
        if (size := local.numel()) and local.untyped_storage().nbytes() and local.is_contiguous():
            step = size // _ELEMENTS | 1
            taken = local.detach().as_strided(((size - 1) // step + 1,), (step,))
            sample = hash(taken.cpu().contiguous().view(torch.uint8).numpy().tobytes())
        elif size and local.untyped_storage().nbytes():
            taken = local.detach().take(
                torch.arange(0, size, size // _ELEMENTS | 1).to(local.device)
            )
            sample = hash(taken.cpu().view(torch.uint8).numpy().tobytes())
    slots.pop("_local_tensor", None)
    if tensor.is_leaf and tensor.requires_grad:
        slots |= {"requires_grad": True, "_backward_hooks": tensor._backward_hooks or None}
        slots["_post_accumulate_grad_hooks"] = tensor._post_accumulate_grad_hooks or None
    if tensor.is_leaf and tensor.grad is not None:
        slots["grad"] = tensor.grad
    slots = {name: each for name, each in slots.items() if each is not None}
    return Look(Kind.MEMORY, (tensor.dtype, tuple(tensor.shape), sample), slots)


def version_of(value: Any) -> int | None:
    """Return how often a tensor has been written to, which shows what its sample misses."""
    if isinstance(value, numpy.ndarray) or value.is_inference():
        return None
    return int(value._version)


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
        return _flattened(value.numpy(force=True), inside) if value.numel() < 1 << 13 else None
    if cls in (list, tuple, dict):
        members = islice(value.values() if cls is dict else value, 1024 if len(inside) < 5 else 0)
        return [len(value), *(_flattened(each, inside) for each in members)]
    is_part = module_of(cls).startswith("numpy.") or hasattr(cls, "__next__") or cls is range
    if is_top or is_part:
        reduced = value.__reduce_ex__(2)
        parts = () if isinstance(reduced, str) else reduced[1:3]
        return [_flattened(each, inside) for each in parts if each is not dict_of(value)]
    return bytes(value[:_LARGEST_REDUCTION]) if cls is bytearray else None
