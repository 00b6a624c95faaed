"""Defines the decorators that say what a method does to its actor's state."""

import inspect
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any, NamedTuple, TypeVar, overload

from raykeep.errors import RaykeepError

F = TypeVar("F", bound=Callable[..., Any])
_MARK, _KEY = "__raykeep_kind__", "__raykeep_key__"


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


@overload
def latest(method: F) -> F: ...
@overload
def latest(*, key: str) -> Callable[[F], F]: ...


def latest(method: Any = None, *, key: str | None = None) -> Any:
    """A later call makes earlier ones unnecessary. The last one is made again after any restart.

    With `key`, the name of an argument, that holds for each of that argument's values apart.
    """
    if method is None:
        return partial(latest, key=key)
    function = getattr(method, "__func__", method)
    if not callable(function):
        raise RaykeepError(f"name the argument as in @latest(key={method!r})")
    if key is not None:
        if key not in inspect.signature(function).parameters:
            raise RaykeepError(f"{function.__qualname__} has no argument {key!r} to be its key")
        setattr(function, _KEY, key)
    return _marked(method, Kind.LATEST)


def key_of(method: Any) -> str | None:
    """Return the name of the argument by which a `latest` method is keyed."""
    return getattr(method, _KEY, None)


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
