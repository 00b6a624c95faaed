"""Watches one object that the loop began with, and puts the steps' changes back into it in place.

A part notes how its object began. What no step has changed is never stored, so on a resume it has
what the script gives it, and an object is never replaced by a copy.
"""

import itertools
import operator
import re
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from functools import cached_property
from types import CellType
from typing import Any, NamedTuple

import numpy

from raykeep.calls.handle import GroupHandle, Handle
from raykeep.driver.variables import stamps
from raykeep.driver.variables.outside import ATOMS, attributes_of, is_loader
from raykeep.driver.variables.paths import Advanced, Unkeepable
from raykeep.state import adapters
from raykeep.util.log import ignored, ignoring

ABSENT: Any = type("Absent", (), {})()
LARGE = 1 << 30  # the weight of a part whose size is not known
_REMEMBERED = {*ATOMS, Handle, GroupHandle}
_MOST_KEYS = 64  # of a dict that are stored one by one
_BYTES_OF_AN_ENTRY = 256  # which take as long to hash as an entry takes to compare

IsLeft = Callable[[Any, Any], bool]  # given the first value and a new one: is it left to a launch?


class Change(NamedTuple):
    label: str  # of the member; empty for the whole object
    content: Any
    first: Any = ABSENT  # the value that the loop began with


class Entries(NamedTuple):
    """A list that is made anew for each step's end, and which `owner` and `role` identify."""

    owner: Any
    role: str
    entries: list[Any]


class Part:
    """Compares its object's `stamp` with the first. Once changed, it stays so."""

    kind = "state"
    weight = 1  # about the cost of `look`, in entries

    def __init__(self, value: Any) -> None:
        self.value = value
        self.is_changed = False

    def members(self) -> dict[str, Any]:
        """Return the objects that this one leads to, by label."""
        return {}

    def note(self) -> None:
        self._first = self.stamp()

    def stamp(self) -> Any:
        return self.content()

    def glance(self) -> None:
        """Do what `look` can do at no cost."""

    def look(self, is_left: IsLeft) -> None:
        self.is_changed = self.is_changed or self.stamp() != self._first

    def changes(self, is_left: IsLeft) -> Iterator[Change]:
        yield Change("", self.content())

    def content(self) -> Any:
        raise NotImplementedError

    def restore(self, content: Any) -> None:
        raise NotImplementedError


def _are_the_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in ATOMS and old == new)


def _are_identical(old: Any, new: Any) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))


def _key_and_value(content: Any) -> tuple[Any, Any]:
    return content[0], content[1] if len(content) > 1 else ABSENT


class Slots(Part):
    """Named values, of which each is stored only if a step has assigned it."""

    kind = "attributes"

    def read(self) -> dict[Any, Any]:
        raise NotImplementedError

    def put(self, key: Any, value: Any) -> None:
        """Assign a value, or with `ABSENT` remove it."""
        raise NotImplementedError

    def label(self, key: Any) -> str:
        return f".{key}"

    def members(self) -> dict[str, Any]:
        found = self.read()
        self.weight = len(found) + 1
        return {self.label(key): each for key, each in found.items() if type(each) not in ATOMS}

    def note(self) -> None:
        self.first, self.changed = self.read(), dict[Any, None]()

    def look(self, is_left: IsLeft) -> None:
        now, first = self.read(), self.first
        if not (_are_identical(first.values(), now.values()) and _are_identical(first, now)):
            for key in first | now:
                if not _are_the_same(first.get(key, ABSENT), now.get(key, ABSENT)):
                    self.changed[key], self.is_changed = None, True
                    if type(first.get(key)) not in _REMEMBERED:
                        first[key] = ABSENT  # which lets go of a ref or a version

    def changes(self, is_left: IsLeft) -> Iterator[Change]:
        self.look(is_left)
        now = self.read()
        for key in self.changed:
            first = self.first.get(key, ABSENT)
            if key not in now:
                yield Change(self.label(key), (key,), first)
            elif not is_left(first, now[key]):
                yield Change(self.label(key), (key, now[key]), first)

    def restore(self, content: Any) -> None:
        self.put(*_key_and_value(content))
        self.changed[content[0]] = None


class Attributes(Slots):
    def read(self) -> dict[Any, Any]:
        found, cls = attributes_of(self.value), type(self.value)
        if is_loader(self.value):  # the others belong to its iterators
            return {
                name: found.get(name)
                for name in ("dataset", "sampler", "batch_sampler", "generator")
            }
        if stamps.is_tensor(self.value):
            return {"grad": self.value.grad} if self.value.is_leaf else {}
        return {n: e for n, e in found.items() if n not in _cached_in(cls)}

    def put(self, key: Any, value: Any) -> None:
        own = getattr(self.value, "__dict__", None)
        if own is not None and not hasattr(getattr(type(self.value), key, None), "__set__"):
            _put(own, key, value)
        elif value is not ABSENT:
            object.__setattr__(self.value, key, value)
        else:
            with ignoring(AttributeError):
                object.__delattr__(self.value, key)


_cached: dict[type, set[str]] = {}


def _cached_in(cls: type) -> set[str]:
    """Name the cached properties, which a resumed script computes from its own settings."""
    if cls not in _cached:
        members = (each for base in cls.__mro__ for each in vars(base).items())
        _cached[cls] = {name for name, each in members if type(each) is cached_property}
    return _cached[cls]


def _put(mapping: Any, key: Any, value: Any) -> None:
    base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
    if value is not ABSENT:
        base.__setitem__(mapping, key, value)
    elif key in mapping:
        base.__delitem__(mapping, key)


class ClassAttributes(Slots):
    def read(self) -> dict[Any, Any]:
        found = vars(self.value).items()
        return {n: e for n, e in found if not n.startswith(("__", "_abc_")) or callable(e)}

    def put(self, key: Any, value: Any) -> None:
        if value is not ABSENT:
            setattr(self.value, key, value)
        elif key in vars(self.value):
            delattr(self.value, key)


class Global(NamedTuple):
    """A variable of a module."""

    space: dict[str, Any]
    name: str


class Variable(Slots):
    """A `Global`, or a closure's cell."""

    def label(self, key: Any) -> str:
        return ""

    def read(self) -> dict[Any, Any]:
        if isinstance(self.value, CellType):
            with ignoring(ValueError):  # not assigned yet
                return {"": self.value.cell_contents}
            return {}
        space, name = self.value
        return {"": space[name]} if name in space else {}

    def put(self, key: Any, value: Any) -> None:
        if not isinstance(self.value, CellType):
            _put(self.value.space, self.value.name, value)
        elif value is not ABSENT:
            self.value.cell_contents = value


def _items_of(mapping: Any) -> dict[Any, Any]:
    base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
    return mapping.copy() if type(mapping) is dict else dict(base.items(mapping))


def fill(container: Any, entries: Any) -> None:
    """Give a dict, a set or a sequence these entries in place of its own."""
    if isinstance(container, dict):
        for key in list(container):
            _put(container, key, ABSENT)
        for key, value in entries.items():
            _put(container, key, value)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(entries)


class Container(Part):
    """A container that is stored whole. The entries of a `deep` one have no parts of their own."""

    kind = "entries"

    def __init__(self, value: Any, *, deep: bool = False) -> None:
        super().__init__(value)
        self._is_deep, self._length = deep, len(value)
        self.weight = self._length + 1
        if deep and not (self._length < 1 << 14 and ATOMS.issuperset(map(type, self._entries()))):
            self.weight = LARGE

    def _entries(self) -> list[Any]:
        if isinstance(self.value, dict):
            return [*(items := _items_of(self.value)), *items.values()]
        return list(self.value)

    def members(self) -> dict[str, Any]:
        if self._is_deep or isinstance(self.value, set | frozenset):
            return {}
        return {f"[{n}]": e for n, e in enumerate(self._entries()) if type(e) not in ATOMS}

    def stamp(self) -> Any:
        return stamps.of_entries(self._entries()) if self.weight == LARGE else self._entries()

    def glance(self) -> None:
        self.is_changed = self.is_changed or len(self.value) != self._length

    def look(self, is_left: IsLeft) -> None:
        self.glance()
        if self.is_changed or self.weight == LARGE:
            super().look(is_left)
        elif not _are_identical(self._first, now := self._entries()):
            pairs = zip(self._first, now, strict=False)
            self.is_changed = not all(_are_the_same(*each) or is_left(*each) for each in pairs)
        if self.is_changed:
            self._first = None

    def content(self) -> Any:
        if isinstance(self.value, tuple | frozenset):
            raise Unkeepable("a step has changed an entry of this long tuple. Make it a list")
        if not isinstance(self.value, dict):
            return [Entries(self.value, "entries", list(self.value))]
        items = _items_of(self.value)
        return [
            Entries(self.value, "keys", [*items]),
            Entries(self.value, "values", [*items.values()]),
        ]

    def restore(self, content: Any) -> None:
        if type(content) is tuple:  # the dict was shorter then
            _put(self.value, *_key_and_value(content))
        elif isinstance(self.value, dict):
            values = content[1] if len(content) > 1 else map(self.value.__getitem__, content[0])
            fill(self.value, dict(zip(content[0], values, strict=True)))
        else:
            fill(self.value, *content)


class Items(Slots):
    """A short dict. Once steps have changed many of its keys, it is stored whole."""

    kind = "entries"
    _is_whole = _is_reordered = False

    def read(self) -> dict[Any, Any]:
        return _items_of(self.value)

    def put(self, key: Any, value: Any) -> None:
        _put(self.value, key, value)

    def label(self, key: Any) -> str:
        if type(key) in ATOMS:
            return f"[{key!r}]"
        return f"[#{next((n for n, each in enumerate(self.value) if each is key), '')}]"

    def members(self) -> dict[str, Any]:
        self.weight, found = len(self.value) + 1, {}
        for n, (key, value) in enumerate(self.read().items()):
            if type(key) in ATOMS:
                found[f"[{key!r}]"] = value
            else:
                found |= {f".keys()[{n}]": key, f"[#{n}]": value}
        return {label: each for label, each in found.items() if type(each) not in ATOMS}

    def look(self, is_left: IsLeft) -> None:
        if not self._is_whole:
            super().look(is_left)
            self._is_whole = len(self.changed) > _MOST_KEYS
            if not _are_identical(self.first, self.value) and list(self.first) != list(self.value):
                self.is_changed = self._is_reordered = True

    def changes(self, is_left: IsLeft) -> Iterator[Change]:
        self.look(is_left)
        if self._is_whole:
            yield Change("", Container(self.value).content())
            return
        yield from super().changes(is_left)
        if self._is_reordered:
            yield Change("", [list(self.value)])

    def restore(self, content: Any) -> None:
        if type(content) is tuple:
            super().restore(content)
        elif len(content) > 1:
            Container(self.value).restore(content)
            self._is_whole = True
        else:  # the order of the keys
            now = self.read()
            fill(self.value, {key: now[key] for key in content[0] if key in now} | now)


class Array(Part):
    """The elements of a NumPy array or a tensor."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._is_numpy = isinstance(value, numpy.ndarray)
        self._shape, self._version = tuple(value.shape), self._count_of_writes()
        size = value.nbytes if self._is_numpy else value.numel() * value.element_size()
        self.weight = 100 + size // _BYTES_OF_AN_ENTRY

    def _count_of_writes(self) -> int:
        return 0 if self._is_numpy or self.value.is_inference() else int(self.value._version)

    def stamp(self) -> Any:
        if self._is_numpy and self.value.dtype.hasobject:
            return stamps.of_entries(list(self.value.flat))
        return stamps.of_array(self.value)

    def glance(self) -> None:
        self.is_changed = self.is_changed or self._count_of_writes() != self._version

    def content(self) -> Any:
        return self._shape, self.value.view() if self._is_numpy else self.value.detach()

    def restore(self, content: Any) -> None:
        shape, values = content
        if shape != self._shape:
            raise Unkeepable(f"it began with the shape {shape}, and now has {self._shape}")
        if self._is_numpy:
            self.value[...] = values
            return
        try:
            if (values.shape, values.dtype) == (self.value.shape, self.value.dtype):
                self.value.data.copy_(values)
                return
        except RuntimeError as error:  # several of its elements share their memory
            ignored(error)
        self.value.data = values


class RandomState(Part):
    weight = 200

    def stamp(self) -> Any:
        return stamps.of_value(self.content())

    def content(self) -> Any:
        return adapter_for(self.value).save(self.value)

    def restore(self, content: Any) -> None:
        adapter_for(self.value).load_into(self.value, content)


def adapter_for(value: Any) -> Any:
    """Return the way to restore an object in place: a random generator, or a registered type."""
    registered = adapters.registered_for(value)
    return registered if registered and registered.load_into else adapters.for_generator(value)


class NativeState(Part):
    """An object whose state is not in its attributes, as its pickle has it."""

    weight = LARGE

    def stamp(self) -> Any:
        return stamps.of_value(self.value)

    def content(self) -> Any:
        reduced = self.value.__reduce_ex__(4)
        if len(reduced) < 3 or reduced[2] is None:
            raise Unkeepable(f"a {type(self.value).__name__} cannot be restored in place")
        return reduced[2]

    def restore(self, content: Any) -> None:
        self.value.__setstate__(content)


class Buffer(Part):
    """A `bytearray` or an `array.array`."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.weight += len(value) // _BYTES_OF_AN_ENTRY

    def stamp(self) -> Any:
        return stamps.of_value(self.value)

    def content(self) -> Any:
        return self.value[:]

    def restore(self, content: Any) -> None:
        self.value[:] = content


class Lines(Iterator[str]):
    """Stands in for a text file, which does not tell its position once `next` has read from it."""

    def __init__(self, file: Any) -> None:
        self.file = file

    @staticmethod
    def can_tell(file: Any) -> bool:
        return isinstance(stamps.progress_of(file), int)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["file"], name)

    def __enter__(self) -> "Lines":
        return self

    def __exit__(self, *error: object) -> None:
        self.file.close()

    def __next__(self) -> str:
        if line := self.file.readline():
            return str(line)
        raise StopIteration


class FilePosition(Part):
    kind = "position"

    def stamp(self) -> Any:
        return stamps.progress_of(self.value)

    def content(self) -> Any:
        if not (self.value.closed or Lines.can_tell(self.value)):
            raise Advanced
        return self.stamp()

    def restore(self, content: Any) -> None:
        self.value.close() if content is None else self.value.seek(content)


class SequencePosition(Part):
    """An iterator over a list or a tuple. The last item shows that it is the same sequence."""

    kind = "position"

    def _place(self) -> tuple[Any, int | None]:
        _, (sequence,), *index = self.value.__reduce__()
        return sequence, index[0] if index else None

    def members(self) -> dict[str, Any]:
        return {".sequence": self._place()[0]}

    def stamp(self) -> Any:
        return self._place()[1]

    def content(self) -> Any:
        sequence, index = self._place()
        return index, stamps.of_item(sequence[index - 1 : index]) if index else None

    def restore(self, content: Any) -> None:
        if content[0] is None:
            deque(self.value, maxlen=0)
        else:
            self.value.__setstate__(content[0])
        if self.content() != content:
            raise Unkeepable(f"its item {content[0] - 1} is not the one that it gave at first")


class Count(Part):
    """An iterator over a range, or an `itertools.count` of whole numbers."""

    kind = "position"

    @staticmethod
    def place_of(iterator: Any) -> tuple[int, int] | None:
        """Return the next number and the stride. None for any other iterator."""
        if type(iterator) is type(iter(range(0))):
            reduced: Any = iterator.__reduce__()
            _, (numbers,), index = reduced
            return numbers.start + (index or 0) * numbers.step, numbers.step
        is_count = type(iterator) is itertools.count
        found = (
            re.fullmatch(r"count\((-?\d+)(?:, (-?\d+))?\)", repr(iterator)) if is_count else None
        )
        return (int(found[1]), int(found[2] or 1)) if found else None

    def content(self) -> Any:
        return self.place_of(self.value)

    def restore(self, content: Any) -> None:
        number, stride = self.content()
        deque(
            itertools.islice(self.value, max((content[0] - number) // (stride or 1), 0)), maxlen=0
        )
        if self.content() != content:
            raise Unkeepable(f"it no longer comes to {content[0]}")


class HiddenPosition(Part):
    """Any other iterator. It can only be seen to have moved."""

    kind, weight = "position", 100

    def members(self) -> dict[str, Any]:
        found = stamps.referents_of(self.value)
        if frame := getattr(self.value, "gi_frame", None):
            found += [each for each in frame.f_locals.values() if isinstance(each, dict)]
        return {f".held[{n}]": each for n, each in enumerate(found) if type(each) not in ATOMS}

    def stamp(self) -> Any:
        return stamps.progress_of(self.value)

    def content(self) -> Any:
        raise Advanced


class Waiting(Part):
    """A queue between threads. What its other end has done cannot be brought back."""

    def stamp(self) -> Any:
        return self.value.unfinished_tasks, self.value.qsize()

    def content(self) -> Any:
        raise Unkeepable("it is a queue between threads")
