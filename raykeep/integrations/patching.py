"""Replaces a trainer's functions, and finds the names that its installed release lacks."""

import pkgutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import wraps
from typing import Any

from raykeep.util.log import ignoring


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> ExitStack:
    """Have `wrapper(original, ...)` take the calls of a module's, class's or object's function.

    Closing the returned stack puts the original back. Left unclosed, the patch stays.
    """
    original, undo = getattr(owner, name), ExitStack()
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, call)
    return undo


def find(owner: str) -> Any:
    """Return what a name such as `package.module:Class` stands for, or None if that is gone."""
    with ignoring(ImportError, AttributeError):
        return pkgutil.resolve_name(owner)
    return None


def missing(needed: Mapping[str, str]) -> list[str]:
    """Return the names that are gone. `needed` has them with spaces between, by their owner."""
    return [
        f"{owner.replace(':', '.').rstrip('.')}.{name}"
        for owner, names in needed.items()
        for name in names.split()
        if not hasattr(find(owner), name)
    ]
