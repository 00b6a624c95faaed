"""Defines `wrap`, which makes a kept actor of a class that its user cannot edit."""

import inspect
import types
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from raykeep._ray import runtime
from raykeep.actor.api.kept import DEFAULT_OPTIONS, KeptActor
from raykeep.calls.methods import ROLES, methods_of, role_of
from raykeep.errors import RaykeepError

Names = str | Iterable[str]
_RAYS_OWN_RECOVERY = "max_restarts", "max_task_retries"


def wrap(
    cls: Any,
    *,
    setup: Names = (),
    readonly: Names = (),
    latest: Names = (),
    push: Names = (),
    transient: Names = (),
) -> Any:
    """Return a subclass of `cls` and `KeptActor`. The class itself is not changed.

    The first four name the methods that would have that decorator, and `transient` the attributes
    that are not kept. Each name may be a glob pattern. A class under `@ray.remote` keeps the
    options that it was given there.
    """
    options = {k: v for k, v in runtime.options_of(cls).items() if k not in _RAYS_OWN_RECOVERY}
    cls = getattr(cls, "__ray_actor_class__", cls)
    if not inspect.isclass(cls):
        raise RaykeepError(f"raykeep.wrap takes a class, not {cls!r:.60}")
    if getattr(cls, "options", KeptActor.options).__doc__ != KeptActor.options.__doc__:
        raise RaykeepError(
            f"{cls.__name__}.options would hide KeptActor's; derive a class that renames it"
        )
    patterns = {"setup": setup, "readonly": readonly, "latest": latest, "push": push}
    namespace = {
        "__module__": cls.__module__,
        "__qualname__": f"<wrapped>.{cls.__name__}",
        "__doc__": cls.__doc__,
        "transient": _listed(transient),
        ROLES: getattr(cls, ROLES, {}) | _roles(cls, patterns),
        DEFAULT_OPTIONS: getattr(cls, DEFAULT_OPTIONS, {}) | options,
    }
    bases = (cls,) if issubclass(cls, KeptActor) else (cls, KeptActor)
    return types.new_class(cls.__name__, bases, {}, lambda body: body.update(namespace))


def _listed(names: Names) -> tuple[str, ...]:
    listed = (names,) if isinstance(names, str) or not isinstance(names, Iterable) else (*names,)
    if others := [each for each in listed if not isinstance(each, str)]:
        raise RaykeepError(f"raykeep.wrap takes names as text, not {others[0]!r:.60}")
    return listed


def _roles(cls: type, patterns: dict[str, Names]) -> dict[str, str]:
    """Return the role of each method that a pattern matches."""
    names = [name for name in methods_of(cls, KeptActor) if not name.startswith("__ray_")]
    roles: dict[str, str] = {}
    for role, pattern in ((r, each) for r, some in patterns.items() for each in _listed(some)):
        if not (matches := [name for name in names if fnmatchcase(name, pattern)]):
            raise RaykeepError(f"{cls.__name__} has no method that matches {role}={pattern!r}")
        for name in matches:
            earlier = roles.get(name) or role_of(inspect.getattr_static(cls, name))
            if earlier not in (None, role):
                raise RaykeepError(f"{cls.__name__}.{name} cannot be both {earlier} and {role}")
            roles[name] = role
    return roles
