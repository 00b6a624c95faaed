"""Defines the driver's control messages to an actor, and their results.

They travel as calls, so they keep their place among the driver's calls of the user's methods.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Any, Generic, NamedTuple, TypeVar

from raykeep.actor.process.given import ArgumentHashes
from raykeep.distributed.coordinator import Barrier
from raykeep.distributed.identity import ActorIdentity
from raykeep.distributed.pace import Pace
from raykeep.store.mark import Mark
from raykeep.store.states import Check
from raykeep.util.gpu_memory import GpuUsage

R = TypeVar("R")


class MemoryUsage(NamedTuple):
    worker_id: str
    node_id: str
    size: int  # of the actor's own memory and its children's
    headroom: int  # on its node, until the first kill


class Readings(NamedTuple):
    """How an actor is doing after a step. None of it goes into the mark."""

    usage: MemoryUsage
    gpus: tuple[GpuUsage, ...]
    nan_weight: str = ""  # the name of a trained one that has turned NaN
    pace: Pace | None = None  # of a rank


class JournalEnd(NamedTuple):
    """A kept actor's part of a step's mark."""

    position: int
    versions: set[str]  # that it needs kept, even if it has a checkpoint at this position
    replay_versions: frozenset[str]  # those too that a replay up to here needs
    stateless: bool
    saved: bool  # at this position, or being so
    save_seconds: float  # that its last save took
    save_waits_for: str  # in words, if a snapshot's save cannot start yet


class ServerEnd(NamedTuple):
    """A server's part of a step's mark."""

    calls: bytes  # that a resume makes again
    versions: set[str]  # that it needs kept


class NotYet(NamedTuple):
    """The actor must be asked again, as it has had calls of its own under way, say."""

    waits_for: str


class Reached(NamedTuple):
    """The actor has recovered to the mark."""

    warnings: list[str]
    check: Check | None
    verdict: str  # the check in words
    arguments: ArgumentHashes | None = None


class Unreachable(NamedTuple):
    reason: str


class Snapshot(Enum):
    ROUTINE = "another will follow, so it may be written from a fast tier that could be given up"
    NEEDED = "it is written from the actors' own memory"


class ControlMessage(Generic[R]):
    """A message whose result has the type `R`."""

    @classmethod
    def method(cls) -> str:
        """Return its name as a call, which no method of the user's can have."""
        return f"@{cls.__name__}"


@dataclass(frozen=True)
class PrepareCommit(ControlMessage[JournalEnd | ServerEnd | NotYet]):
    """Make the journal durable, for the mark that will say that `step` steps are finished."""

    step: int
    barrier: Barrier
    snapshot: Snapshot | None = None  # with one, it saves even if that is not due


@dataclass(frozen=True)
class TakeReadings(ControlMessage[Readings]):
    """Report on the step whose commit has just been prepared."""


@dataclass(frozen=True)
class SaveNow(ControlMessage[bool | None]):
    """Write a checkpoint. The result is whether that succeeded, or None to be asked again."""

    barrier: Barrier


@dataclass(frozen=True)
class TryResume(ControlMessage[Reached | Unreachable]):
    """Recover to `mark` in memory, and leave the journal as it is."""

    mark: Mark


class CommitResume(TryResume):
    """Recover to `mark`, unless that has been done, and cut the journal there."""


@dataclass(frozen=True)
class Restore(ControlMessage[list[str]]):
    """Take a server to where a mark's `calls` had it. The result is what to warn of."""

    calls: bytes | None  # None for one that is new to the run
    actors: list[ActorIdentity]  # rank 0 of each that may have pushed to it


@dataclass(frozen=True)
class PushAgain(ControlMessage[bool]):
    """Repeat the last push, for a server's new process. False if it must be asked again."""

    barrier: Barrier


@dataclass(frozen=True)
class WaitForSave(ControlMessage[None]):
    """Answer once earlier calls and any background save are over."""


@dataclass(frozen=True)
class TrimHeap(ControlMessage[int]):
    """Return freed heap to the system. The result is how many bytes that was."""

    of_gpus: bool = False  # free the garbage that holds GPU memory instead


@dataclass(frozen=True)
class RestartProcess(ControlMessage[None]):
    """Exit, if this is still that worker. The next process gets the message, and answers it."""

    worker_id: str


@dataclass(frozen=True)
class AskObserver(ControlMessage[Any]):
    """Return the report of the process's `ActorObserver`."""
