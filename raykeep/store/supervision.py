"""What a supervisor and the job under it leave for each other, and for those who look later."""

import os
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raykeep import disk
from raykeep.errors import RaykeepError
from raykeep.store import documents
from raykeep.store.folder import RunFolder

DEFAULT_GRACE = 25.0  # Slurm and Kubernetes send SIGKILL 30 s after SIGTERM
EXIT_CODES = {"finished": 0, "stopped": os.EX_TEMPFAIL, "failed": 1, "dead": 1}
# In the job's environment: the supervisor's folder, and its grace.
FOLDER_VARIABLE, GRACE_VARIABLE = "RAYKEEP_SUPERVISOR", "RAYKEEP_GRACE"
_SIGNALS_READ = 100


@dataclass(frozen=True)
class StopRequest:
    """A request to stop. While it is there, a signal that goes to the whole job ends no actor."""

    cause: str
    evidence: str
    grace: float | None = None  # None for the job's own

    def announcement(self, grace: float) -> str:
        hint = " (a second Ctrl-C stops at once)" * (self.cause == "interrupted")
        when = f"within {grace:g} s{hint}" if grace else "at once"
        return f"stopping {when}: {self.evidence}"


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
    """An attempt is one start of the command. They are counted through all supervisors."""

    pid: int
    command: list[str]
    guard: bool
    state: str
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
class Heartbeat:
    """The last that is known, if everything is killed at once."""

    time: float
    host: str
    boot_id: str
    cgroup: str
    memory_used: int
    memory_limit: int
    oom_kills: int | None  # the kernel's count for that cgroup, or else for the machine
    slurm_end: float | None
    processes: list[dict[str, Any]]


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
    with suppress(OSError, documents.UnreadableFile):  # it is written without waiting for the disk
        return documents.read(Heartbeat, folder.heartbeat)
    return None


def read_stop(folder: RunFolder) -> StopRequest | None:
    with suppress(OSError, RaykeepError):
        return documents.read(StopRequest, folder.stop) if disk.exists(folder.stop) else None
    return None


def write_stop(folder: RunFolder, stop: StopRequest) -> None:
    disk.replace_file(folder.stop, documents.encode(stop), durable=False)


def append_signal(folder: RunFolder, signal: SignalRecord) -> None:
    with folder.signals.open("ab") as file:
        file.write(documents.encode(signal) + b"\n")


def read_signals(folder: RunFolder) -> list[SignalRecord]:
    """The latest, oldest first."""
    found = []
    with suppress(FileNotFoundError), folder.signals.open("rb") as file:
        for line in deque(file, _SIGNALS_READ):
            with suppress(documents.UnreadableFile):  # torn by a kill or a full disk
                found.append(documents.decode(SignalRecord, line, folder.signals))
    return found
