"""Defines the errors that raykeep raises on purpose. Each message needs no traceback."""

from typing import Any

from raykeep.redaction.hiding import redact


class RaykeepError(Exception):
    """An error that the user can mend. The message names the cause."""

    def __str__(self) -> str:
        return str(redact(super().__str__()))


class ActorLost(RaykeepError):
    """raykeep gave up on an actor. `cause` is one of the causes of death, such as `ray_oom`."""

    actor: str
    cause: str

    def __new__(cls, *args: Any, **kwargs: Any) -> "ActorLost":
        # Ray re-raises a task's error as an instance of a subclass that it builds around the
        # original and whose own `cause` would hide ours. Handing back the original avoids that.
        if cls is not ActorLost and args and isinstance(args[0], ActorLost):
            return args[0]
        return super().__new__(cls, *args)

    def __init__(self, actor: str, cause: str, message: str) -> None:
        super().__init__(actor, cause, message)
        self.actor = actor
        self.cause = cause

    def __str__(self) -> str:
        return str(redact(self.args[2]))


class Diverged(RaykeepError):
    """A recovery cannot reach the state that died, so the job must go back to a snapshot."""


class TrainingDiverged(RaykeepError):
    """The guard has ended the launch: for NaN, for skipped updates, or for a collapse."""


class Refused(RaykeepError):
    """A resume would not do what its script says. Nothing has been changed."""
