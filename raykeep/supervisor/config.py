"""Defines what a supervisor is to run, and how."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from raykeep.store.folder import RunFolder
from raykeep.store.launching import Launch
from raykeep.store.rounds import Place, folder_of_node


@dataclass(frozen=True)
class ResumeConfig:
    pattern: str  # a glob that matches the command's checkpoints
    arguments: Sequence[str]  # in which {} stands for one


@dataclass(frozen=True)
class Seat:
    """This supervisor among those of a job's nodes."""

    shared: RunFolder  # that each was given
    node: int = 0
    place: Place | None = None  # if the job is known to have several
    command_hash: str = ""
    began: float = 0.0  # when the user's command did

    @property
    def folder(self) -> RunFolder:
        return folder_of_node(self.shared, self.node)


class Observer(Protocol):
    """A process beside the supervisor, which ends by itself soon after the job."""

    pid: int

    def wait(self, deadline: float) -> None: ...


@dataclass(frozen=True)
class SupervisorConfig:
    folder: RunFolder
    command: Sequence[str]
    grace: float
    restarts: int
    trace: bool
    guard: bool  # otherwise the command is raykeep's own driver
    stdin: bytes | None = None
    resume: ResumeConfig | None = None
    stall: float | None = None  # seconds without progress, after which the job has hung
    restart_on: frozenset[str] | None = None  # the causes, if not the usual ones
    # Whether a job that keeps no run is also restarted as one that does: after an error that may
    # pass, after a failure that its exit status hides, and with old restarts forgiven.
    restarts_as_a_run: bool = False
    notes: Sequence[str] = ()  # said first
    # Called once the supervisor has the folder, to start what is to outlive the job.
    start_observer: Callable[[], Observer] | None = None
    launch: Launch | None = None  # of `raykeep launch`, whose hook the command is to get
    seat: Seat | None = None  # of a command that may be launched once on each node
