"""Reads and writes the variables of the script's frames, and finds what its loop iterates over.

Python shows neither a running frame's stack, where `zip(run.steps(n), loader)` lies, nor a way to
change such an iterator. So it is found among the collector's objects, and changed through `ctypes`.
"""

import ctypes
import gc
import inspect
import itertools
import sys
from collections.abc import Iterator
from traceback import walk_stack
from types import CodeType, FrameType, GeneratorType
from typing import Any

from raykeep.driver.variables import flow

_COMBINING = zip, map, itertools.zip_longest
_DEEPEST = 8


def stack() -> list[FrameType]:
    """Return the frames of the callers, the innermost first."""
    return [each for each, _ in walk_stack(sys._getframe(2))]


class Scope:
    """A frame of the script that is asking for the next step."""

    def __init__(self, frame: FrameType, start_offset: int | None) -> None:
        self.frame, code = frame, frame.f_code
        self.flow = flow.flow_at(code, frame.f_lasti, start_offset)
        own = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        self._locals = set(own) if code.co_flags & inspect.CO_OPTIMIZED else set()
        self.names = self._locals | flow.names_in(code).of_globals

    def shares_with(self, code: CodeType) -> set[str]:
        """Name the variables of this frame that other code may read."""
        cells = {*self.frame.f_code.co_cellvars, *self.frame.f_code.co_freevars}
        of_globals = flow.names_in(code).of_globals & (self.names - self._locals)
        return cells.intersection(code.co_freevars) | of_globals

    def read(self, names: frozenset[str]) -> dict[str, Any]:
        """Return those of these variables that have a value."""
        own = self.frame.f_locals if self._locals else {}
        spaces = ((n, own if n in self._locals else self.frame.f_globals) for n in sorted(names))
        found = {name: space[name] for name, space in spaces if name in space}
        self._forget(own)
        return found

    def write(self, name: str, value: Any) -> None:
        if name not in self._locals:
            self.frame.f_globals[name] = value
            return
        (own := self.frame.f_locals)[name] = value
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.frame), ctypes.c_int(0))
        self._forget(own)

    def _forget(self, own: Any) -> None:
        """Before Python 3.13 a frame keeps that copy, which would hold a batch for a step more.

        It is left alone where the script may have it too, from `locals()`.
        """
        if type(own) is dict and {"locals", "vars"}.isdisjoint(self.names):
            own.clear()


class Request:
    """A request for the next step, which has come through these frames."""

    def __init__(self, frames: list[FrameType]) -> None:
        self.frames = frames
        self._methods = {
            id(each.f_locals.get(each.f_code.co_varnames[0]))
            for each in frames
            if each.f_code.co_name == "__next__" and each.f_code.co_argcount
        }

    def came_through(self, iterator: Any, depth: int = 0) -> bool:
        """Say whether this is the iterator of the steps, or one that wraps it."""
        if isinstance(iterator, GeneratorType):
            return iterator.gi_running and iterator.gi_frame in self.frames
        if hasattr(iterator, "__dict__") or depth > _DEEPEST:
            return id(iterator) in self._methods
        inner = sources_of(iterator) or gc.get_referents(iterator)
        return any(isinstance(e, Iterator) and self.came_through(e, depth + 1) for e in inner)

    def wrappers(self) -> list[Any]:
        """Return each `zip`, `map` and `enumerate` that it came through, the oldest first."""
        kinds = {*_COMBINING, enumerate}
        return [e for e in gc.get_objects() if type(e) in kinds and self.came_through(e)]


def _tuples_in(wrapper: Any) -> list[tuple[Any, ...]]:
    return [each for each in gc.get_referents(wrapper) if type(each) is tuple]


def sources_of(wrapper: Any) -> tuple[Any, ...]:
    """Return a `zip`'s own tuple of its iterators."""
    return next(iter(_tuples_in(wrapper)), ()) if type(wrapper) in _COMBINING else ()


def first_items_of(wrapper: zip) -> tuple[Any, ...]:  # type: ignore[type-arg]
    """Return the tuple that a `zip` is filling, while it is asked for its first."""
    return _tuples_in(wrapper)[1]


def replace_item(owner: tuple[Any, ...], index: int, value: Any) -> None:
    """Change a tuple that only a `zip` or a `map` refers to."""
    old = owner[index]
    slot = ctypes.c_void_p.from_address(
        id(owner) + tuple.__basicsize__ + index * tuple.__itemsize__
    )
    if slot.value != id(old):
        raise RuntimeError("this Python lays a tuple out in another way")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    slot.value = id(value)
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(old))


def count_of(counting: Any) -> int:
    """Return the number that an `enumerate` gives next."""
    return int(counting.__reduce__()[1][1])


def set_count(counting: Any, count: int) -> None:
    slot = ctypes.c_ssize_t.from_address(id(counting) + object.__basicsize__)
    if slot.value != count_of(counting):
        raise RuntimeError("this Python lays an enumerate out in another way")
    slot.value = count
