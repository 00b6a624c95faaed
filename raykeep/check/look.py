"""Defines the walker's description of one object: a value of its own, and its slots."""

from enum import Enum
from typing import Any, NamedTuple

import numpy

from raykeep.util.log import ignoring
from raykeep.util.ownership import (
    is_pythons_own,
)

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
Slots = dict[Any, Any]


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


OPAQUE = Look(Kind.OPAQUE, None, {})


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


def is_variable(name: Any) -> bool:
    return type(name) is str and not is_pythons_own(name)


def version_of(value: Any) -> int | None:
    """Return how often a tensor has been written to, which shows what its sample misses."""
    if isinstance(value, numpy.ndarray) or value.is_inference():
        return None
    return int(value._version)
