"""Defines the decorators that say what a method does to its actor's state."""

import inspect
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any, NamedTuple, TypeVar, overload

from raykeep.errors import RaykeepError

F = TypeVar("F", bound=Callable[..., Any])
_MARK, _KEY = "__raykeep_kind__", "__raykeep_key__"
ROLES = "__raykeep_roles__"  # a class's own table of decorators, by method, as `wrap` makes it
_PUSH = "push"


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
    pushes: bool = False  # such a method is also read-only
    is_served: bool = False  # by an actor with `recovery="restart"`


READY = "__ray_ready__"
OF_EVERY_HANDLE = {READY: Method(Kind.READONLY), "__ray_call__": Method(Kind.CHANGING)}


def _marked(method: F, role: str) -> F:
    function = getattr(method, "__func__", method)
    if (earlier := role_of(function)) not in (None, role):
        raise RaykeepError(f"{function.__qualname__} cannot be both @{earlier} and @{role}")
    setattr(function, _MARK, role)
    return method


def readonly(method: F) -> F:
    """The method only reads kept state, or draws from its generators, and so needs no replay.

    That is checked. Whatever else it changes is kept too, at the cost of a replay or a save.
    """
    return _marked(method, Kind.READONLY.value)


def setup(method: F) -> F:
    """The method builds part of the actor. A restart calls it again before the checkpoint loads."""
    return _marked(method, Kind.SETUP.value)


def push(method: F) -> F:
    """The method sends the actor's weights to servers, and changes no kept state.

    A replay leaves it out. Its last call is made again for a server that has restarted.
    """
    return _marked(method, _PUSH)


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
    return _marked(method, Kind.LATEST.value)


def key_of(method: Any) -> str | None:
    """Return the name of the argument by which a `latest` method is keyed."""
    return getattr(method, _KEY, None)


def role_of(method: Any) -> str | None:
    """Return the name of a method's decorator, if it has one."""
    role = getattr(getattr(method, "__func__", method), _MARK, None)
    return role.value if isinstance(role, Kind) else role


def methods_of(cls: type, base: type, *, served: bool = False) -> dict[str, Method]:
    """Describe the methods that `cls` adds to `base` or overrides, and those of every handle."""
    methods = {name: each._replace(is_served=served) for name, each in OF_EVERY_HANDLE.items()}
    for name in dir(cls):
        found = inspect.getattr_static(cls, name, None)
        if found is inspect.getattr_static(base, name, None):
            continue
        function = getattr(found, "__func__", found)
        is_offered = name in ("__call__", *OF_EVERY_HANDLE) or not name.startswith("__")
        if inspect.isroutine(function) and is_offered:
            role = role_of(function) or getattr(cls, ROLES, {}).get(name, Kind.CHANGING)
            streams = inspect.isasyncgenfunction(function)
            methods[name] = Method(
                Kind.READONLY if role == _PUSH else Kind(role),
                inspect.iscoroutinefunction(function) or streams,
                inspect.isgeneratorfunction(function) or streams,
                getattr(function, "__ray_num_returns__", 1),
                pushes=role == _PUSH,
                is_served=served,
            )
    return methods
