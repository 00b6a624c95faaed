"""Defines the hooks through which code from outside a job follows one process of a kept actor."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from raykeep.calls.methods import Kind
from raykeep.distributed.identity import ActorIdentity


class ActorObserver:
    """Does nothing. `Launch.observer` may make a subclass's instance in its place.

    Each method runs on the user's thread, and `actor` is the user's object.
    """

    def __init__(self, identity: ActorIdentity) -> None:
        self.identity = identity

    def during_call(self, actor: Any, method: str, kind: Kind) -> AbstractContextManager[None]:
        """Return what surrounds a call or its replay. A setup call is not shown."""
        return nullcontext()

    def after_load(self, actor: Any) -> bool:
        """See a recovered state before it is checked, and say whether this has changed it."""
        return False

    def report(self, actor: Any) -> Any:
        """Return the answer to `control.AskObserver`. Every rank is asked at the same point."""
