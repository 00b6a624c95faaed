"""Defines the states of a run, an actor and an incident, as files and `status` spell them."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T", bound="DataclassInstance")


class _Text(str, Enum):
    """Python 3.11's `StrEnum`."""

    def __str__(self) -> str:
        return str(self.value)


class RunState(_Text):
    """A launch begins as `RUNNING`, from any state, and ends in one of the others."""

    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped"  # as asked, or before its last step
    FAILED = "failed"  # of an error that another start would meet again
    DEAD = "dead"  # killed; another start may help

    @property
    def exit_code(self) -> int:
        return {RunState.FINISHED: 0, RunState.STOPPED: os.EX_TEMPFAIL}.get(self, 1)


class ActorState(_Text):
    WAITING = "waiting"  # for its first process
    STARTING = "starting"  # a process is being built or recovered
    READY = "ready"
    RESTARTING = "restarting"  # it has died, and has no new process yet
    LOST = "lost"  # the watchdog has given up on it
    ENDED = "ended"  # with its launch


class IncidentOutcome(_Text):
    """An incident opens as `RECOVERING`, and is closed once with one of the others."""

    RECOVERING = "recovering"
    RECOVERED = "recovered"
    RESTARTED = "restarted"  # a guarded command, whose state is not checked
    DIED_AGAIN = "died_again"
    LOST = "lost"
    UNFINISHED = "unfinished"  # the launch ended first


class Resume(_Text):
    """Where a guarded command has gone on from after a restart, by the steps that it prints."""

    SEEN = "seen"  # the checkpoint that it was offered, or one of its own
    EARLIER = "earlier"  # than that checkpoint
    ANEW = "anew"  # from step 1
    UNKNOWN = "unknown"


class Check(_Text):
    """How a recovered state compares with the one that died, from the best to the worst."""

    IDENTICAL = "identical"
    ROUNDING = "rounding"  # floating-point tensors differ by the kernels' noise alone
    DIFFERS = "differs"

    @staticmethod
    def worst(checks: "Iterable[Check | None]") -> "Check | None":
        """Sum up several. None, for a state that was not compared, is worse than rounding."""
        order = [Check.IDENTICAL, Check.ROUNDING, None, Check.DIFFERS]
        return max(checks, key=order.index, default=Check.IDENTICAL)


@dataclass(frozen=True)
class Ending:
    """How a launch left `RUNNING`, whether its driver, its supervisor or the next one found it."""

    state: RunState
    cause: str | None = None
    evidence: list[str] = field(default_factory=list)
    died: str | None = None  # "driver", a process of the embedded Ray, or one of a guarded job
    error: str | None = None

    def applied_to(self, record: T) -> T:
        """Return a `RunInfo` or a `Supervision` that has this ending. An earlier error stays."""
        changes: dict[str, Any] = dict(vars(self))
        if self.error is None:
            del changes["error"]
        return replace(record, **changes)
