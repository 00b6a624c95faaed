"""Writes and reads the pickles that are stored, so that they survive any move of a module.

The pickler writes raykeep's own classes and functions by their `stored_names`.
"""

import importlib
import io
import pickle
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from raykeep.stored_names import LOCATIONS, lookup
from raykeep.upgrades.pickled_names import OLD_NAMES

_NAMES = {location: name for name, location in LOCATIONS.items()}


def reduce_by_name(value: object) -> Any:
    """Reduce a class or function that has a stored name; `NotImplemented` for anything else."""
    if isinstance(value, type | FunctionType):
        name = _NAMES.get(f"{value.__module__}:{value.__qualname__}")
        if name is not None:
            return lookup, (name,)
    return NotImplemented


class Reduced:
    """Pickles as it is told to: for a call, or a list or dict, which no override is offered."""

    def __init__(self, reduced: tuple[Any, ...]) -> None:
        self._reduced = reduced

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return reduce_by_name(value)


class Unpickler(pickle.Unpickler):
    def persistent_load(self, stand_in: Any) -> Any:
        """A persistent id is the object itself, pickled in another way than its type's."""
        return stand_in

    def find_class(self, module: str, name: str) -> Any:
        if stored_name := OLD_NAMES.get(module, {}).get(name):
            return lookup(stored_name)
        if name == "subimport" and "cloudpickle" in module:
            return _import_module
        return super().find_class(module, name)


def _import_module(name: str) -> Any:
    """Import a module for a function that cloudpickle stored by value.

    cloudpickle lists every submodule whose name the function happens to mention, such as
    `raykeep.job` for a variable `job`. One that has gone since is not needed.
    """
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        if not name.startswith("raykeep."):
            raise
        return importlib.import_module("raykeep")


def dumps(value: object, out_of_band: Callable[[pickle.PickleBuffer], Any] | None = None) -> bytes:
    stream = io.BytesIO()
    Pickler(stream, protocol=5, buffer_callback=out_of_band).dump(value)
    return stream.getvalue()


def loads(data: bytes | bytearray | memoryview, buffers: Iterable[Any] | None = None) -> Any:
    return Unpickler(io.BytesIO(data), buffers=buffers).load()
