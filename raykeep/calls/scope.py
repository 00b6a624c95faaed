"""Tells handles and `publish` which call is running, so that they can be journalled with it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass
class CallScope:
    """Collects what a call sends, publishes and loads.

    Only a call that runs alone has one, so that those things happen in a repeatable order.
    """

    send: Callable[..., Any]
    publish: Callable[[Any, int, str | None], Any] | None
    sent: list[tuple[str, int]] = field(default_factory=list)  # each call's target and number
    published: list[tuple[str, int]] = field(default_factory=list)  # each name and its `keep`
    loaded: set[str] = field(default_factory=set)  # versions
    effects: Any = None  # its `CallEffects`, if it can be replayed
    # Sends a call to a server, on a link if this call needs one.
    send_to_server: Callable[..., Any] | None = None
    builds: bool = False  # it is `__init__` or a setup call, and so may create actors
    key: str | None = None  # of a `latest` call that has one
    given: dict[str, Any] | None = None  # a fingerprint of each argument of a setup call
    built: dict[str, Any] | None = None  # what else a resume compares of that call
    is_restoring: bool = False  # a checkpoint is loaded into what it builds
    is_open: bool = True

    def close(self) -> None:
        self.is_open = False
        # They refer back to the scope, and that cycle would keep the call's arguments alive.
        del self.send, self.publish
        self.effects = self.send_to_server = None


active: ContextVar[CallScope | None] = ContextVar("raykeep_scope", default=None)


def current() -> CallScope | None:
    """Return the running call's scope. None outside one, as in a task that outlived its call."""
    scope = active.get()
    return scope if scope is not None and scope.is_open else None


def restoring() -> bool:
    """Say whether this `__init__` or setup call is part of a recovery that then loads a checkpoint.

    Kept tensors then need their shapes and no values, so their weights need not be read.
    """
    return (scope := current()) is not None and scope.is_restoring


@contextmanager
def suspended() -> Iterator[None]:
    """Run something as if outside the call, so that nothing that it does is journalled."""
    token = active.set(None)
    try:
        yield
    finally:
        active.reset(token)
