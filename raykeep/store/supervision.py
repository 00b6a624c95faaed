"""Stores a supervisor's state, heartbeat and signals, and which run its job has taken."""

from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from raykeep.store import documents
from raykeep.store.folder import RunFolder
from raykeep.store.states import RunState
from raykeep.upgrades.documents import HEARTBEAT
from raykeep.util import jsonl
from raykeep.util.log import ignoring

DEFAULT_GRACE = 25.0  # Slurm and Kubernetes send SIGKILL 30 s after SIGTERM
# In the job's environment: the supervisor's folder, and its grace.
FOLDER_VARIABLE, GRACE_VARIABLE = "RAYKEEP_SUPERVISOR", "RAYKEEP_GRACE"
RESTARTS_VARIABLE = "RAYKEEP_RESTARTS_LEFT"
_SIGNALS_READ = 100


@dataclass(frozen=True)
class SignalRecord:
    time: float
    name: str
    receiver: str
    receiver_pid: int
    pid: int | None  # the sender's: None for the kernel, 0 outside this PID namespace
    user: str | None = None
    command: str | None = None  # None if it was gone before it could be read
    from_the_job: bool = False

    def __str__(self) -> str:
        if self.pid is None:
            sender = "the kernel" + _FROM_A_TERMINAL.get(self.name, "")
        elif self.pid == 0:
            sender = f"a process outside this container (user {self.user})"
        else:
            sender = f"process {self.pid} (user {self.user}, {self.command or 'already gone'})"
        return f"{self.receiver} got {self.name} from {sender}"


_FROM_A_TERMINAL = {
    "SIGINT": ", as for Ctrl-C",
    "SIGQUIT": ", as for Ctrl-\\",
    "SIGHUP": ", as for a closed terminal",
}


@dataclass(frozen=True)
class Supervision:
    """A supervisor's state. An attempt is one start of the command, counted over all of them."""

    pid: int
    command: list[str]
    guard: bool
    state: RunState
    attempt: int = 0
    restarts: int = 0
    command_pid: int | None = None
    exit_status: int | None = None
    # Of the end:
    cause: str | None = None
    evidence: list[str] = field(default_factory=list)
    died: str | None = None
    rank: int | None = None
    step: int | None = None
    raykeep_supervisor: bool = True


@dataclass(frozen=True)
class Progress:
    """What a guarded job's output has shown since it was last started."""

    output_at: float | None = None
    step: int | None = None
    steps: int | None = None
    step_at: float | None = None
    step_seconds: float | None = None  # the mean of recent steps
    longest_gap: float | None = None  # between two recent reports of a step


@dataclass(frozen=True)
class Heartbeat:
    """The machine a second ago, which is all that is known if everything is killed at once."""

    FORMAT: ClassVar = HEARTBEAT

    time: float
    host: str
    boot_id: str
    cgroup: str
    memory_used: int
    memory_limit: int
    oom_kills: int | None  # the kernel's count for that cgroup, or else for the machine
    slurm_end: float | None
    processes: list[dict[str, Any]]
    oom_group: int | None = None  # see `readings.oom_group`
    memory_rise: int = 0  # since the heartbeat before
    progress: Progress | None = None
    fast_tier: dict[str, Any] | None = None  # see `Usage.as_reading`


@dataclass(frozen=True)
class Announcement:
    """`raykeep.start` tells its supervisor which run it has taken."""

    path: str
    launch: int

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.path))


def read_supervision(folder: RunFolder) -> Supervision | None:
    return documents.read_if_ours(Supervision, folder.supervision, "raykeep_supervisor")


def read_heartbeat(folder: RunFolder) -> Heartbeat | None:
    # It is written without waiting for the disk.
    return documents.read_if_sound(Heartbeat, folder.heartbeat, OSError)


def append_signal(folder: RunFolder, signal: SignalRecord) -> None:
    with ignoring(OSError):
        jsonl.append(folder.signals, [documents.as_row(signal)])


def read_signals(folder: RunFolder) -> list[SignalRecord]:
    """Return the latest signals, oldest first."""
    found = []
    with ignoring(FileNotFoundError), folder.signals.open("rb") as file:
        for line in deque(file, _SIGNALS_READ):
            with ignoring(documents.UnreadableFile):  # torn by a kill or a full disk
                found.append(documents.decode(SignalRecord, line, folder.signals))
    return found
