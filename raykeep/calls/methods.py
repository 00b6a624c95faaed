"""Defines the decorators that say what a method does to its actor's state."""

import inspect
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple, TypeVar

from raykeep.errors import RaykeepError

F = TypeVar("F", bound=Callable[..., Any])
_MARK = "__raykeep_kind__"


class Kind(str, Enum):
    CHANGING = "changing"
    READONLY = "readonly"
    SETUP = "setup"
    LATEST = "latest"


class Method(NamedTuple):
    kind: Kind
    is_async: bool = False
    is_generator: bool = False
    num_returns: int = 1


def _marked(method: F, kind: Kind) -> F:
    function = getattr(method, "__func__", method)
    if (earlier := getattr(function, _MARK, kind)) != kind:
        raise RaykeepError(
            f"{function.__qualname__} cannot be both @{earlier.value} and @{kind.value}"
        )
    setattr(function, _MARK, kind)
    return method


def readonly(method: F) -> F:
    """The method changes no kept state. It is retried if it was in flight, and not replayed."""
    return _marked(method, Kind.READONLY)


def setup(method: F) -> F:
    """The method builds part of the actor. A restart calls it again before the checkpoint loads."""
    return _marked(method, Kind.SETUP)


def latest(method: F) -> F:
    """A later call makes earlier ones unnecessary. The last one is made again after any restart."""
    return _marked(method, Kind.LATEST)


def methods_of(cls: type, base: type) -> dict[str, Method]:
    """Describe the methods that `cls` adds to `base`, or overrides."""
    methods = {}
    for name in dir(cls):
        found = inspect.getattr_static(cls, name, None)
        if found is inspect.getattr_static(base, name, None):
            continue
        function = getattr(found, "__func__", found)
        if inspect.isroutine(function) and (name == "__call__" or not name.startswith("__")):
            methods[name] = Method(
                getattr(function, _MARK, Kind.CHANGING),
                inspect.iscoroutinefunction(function),
                inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function),
                getattr(function, "__ray_num_returns__", 1),
            )
    return methods
