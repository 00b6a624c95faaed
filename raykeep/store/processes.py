"""What is known of each actor's processes in one launch. An incarnation is one such process."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from raykeep.store import documents
from raykeep.store.folder import RunFolder, file_name


@dataclass(frozen=True)
class Enrolment:
    max_restarts: int = -1
    asks: dict[str, float] = field(default_factory=dict)  # resources
    group: str | None = None
    rank: int = 0
    size: int = 0


@dataclass
class Watched:
    """The watchdog's entry for one actor."""

    name: str
    actor_id: str
    enrolment: Enrolment
    deaths: int = 0
    incidents: int = 0  # the deaths that did not follow from a peer's
    open_incidents: list[int] = field(default_factory=list)
    admissions: int = 0
    # Of the latest incarnation that asked to start:
    incarnation: int = -1
    pid: int | None = None
    worker_id: str | None = None
    node_id: str | None = None
    ready_at: float | None = None
    done: str = ""  # to restore it
    error: str | None = None  # why it could not start or go on, as it reported before it exited
    error_cause: str | None = None
    error_is_final: bool = False
    # For the restart policy:
    was_ever_ready: bool = False
    streak: list[str | None] = field(default_factory=list)
    start_at: float = 0.0
    lost: str | None = None  # the message for its callers, once it is given up
    lost_cause: str | None = None
    deaths_since_lost: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.enrolment, dict):  # as it is read
            self.enrolment = Enrolment(**self.enrolment)

    @property
    def is_alive(self) -> bool:
        """As far as the watchdog has heard, of the latest incarnation that asked to start."""
        return self.deaths == self.incarnation


@dataclass(frozen=True)
class Assembly:
    """The processes of a group that met at one rendezvous, by rank."""

    host: str
    port: int
    workers: list[str]
    nodes: list[str]


@dataclass(frozen=True)
class Waits:
    """What each lone actor or group that has no node is waiting for, and since when."""

    reasons: dict[str, str]
    since: dict[str, float]
    timeout: float


def assembly_path(folder: RunFolder, launch: int, group: str) -> Path:
    return folder.watch(launch) / "groups" / f"{file_name(group)}.json"


def waits_path(folder: RunFolder, launch: int) -> Path:
    return folder.watch(launch) / "waits"


def watched_path(folder: RunFolder, launch: int, actor: str) -> Path:
    return folder.watch(launch) / f"{file_name(actor)}.json"


def write_watched(folder: RunFolder, launch: int, watched: Watched) -> None:
    documents.write(watched_path(folder, launch, watched.name), watched)


def read_watched(folder: RunFolder, launch: int) -> list[Watched]:
    paths = sorted(folder.watch(launch).glob("[!.]*.json"))
    return list(filter(None, (documents.read(Watched, path) for path in paths)))


@dataclass(frozen=True)
class Pulse:
    """What an incarnation was last doing. It needs no message to be read after a SIGKILL."""

    doing: str = "while starting"
    call: str | None = None  # tells one call of a method from another
    since: float = 0.0
    finished: int = 0  # calls, by this incarnation


_PULSE_SIZE = 512


def pulse_path(folder: RunFolder, launch: int, actor: str, worker_id: str) -> Path:
    return folder.watch(launch) / f"{file_name(actor)}.{worker_id[:12]}.pulse"


def sigterm_path(pulse: Path) -> Path:
    """Holds the Python stacks of an incarnation that got SIGTERM, and is empty otherwise."""
    return pulse.with_suffix(".sigterm")


def read_pulse(path: Path) -> Pulse:
    try:
        _, since, finished, call, doing = path.read_text().rstrip(" ").split("\t")
        return Pulse(doing, call or None, float(since), int(finished))
    except (OSError, ValueError):
        return Pulse()


class PulseWriter:
    """One small write in place for each change. Calls may overlap; the newest is shown."""

    def __init__(self, path: Path) -> None:
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        self._lock = threading.Lock()
        self._calls: dict[str, tuple[str, float]] = {}
        self._between = "while starting"
        self._finished = 0

    def between_calls(self, doing: str) -> None:
        with self._lock:
            self._between = doing
            self._write()

    @contextmanager
    def meanwhile(self, doing: str) -> Iterator[None]:
        before = self._between
        self.between_calls(doing)
        try:
            yield
        finally:
            self.between_calls(before)

    def begin(self, call: str, doing: str) -> None:
        with self._lock:
            self._calls[call] = (doing, time.time())
            self._write()

    def end(self, call: str, *, progress: bool) -> None:
        with self._lock:
            del self._calls[call]
            self._finished += progress
            self._write()

    def _write(self) -> None:
        call, (doing, since) = next(reversed(self._calls.items()), ("", (self._between, 0.0)))
        line = f"{documents.VERSION}\t{since}\t{self._finished}\t{call[-250:]}\t{doing[:200]}"
        os.pwrite(self._fd, line.encode().ljust(_PULSE_SIZE), 0)
