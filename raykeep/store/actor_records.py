"""Stores what the watchdog knows of each actor and group in one launch."""

from dataclasses import dataclass, field

from raykeep.store import documents
from raykeep.store.folder import RunFolder
from raykeep.store.states import ActorState, Check


@dataclass(frozen=True)
class Enrolment:
    """What the driver asked for when it created the actor."""

    max_restarts: int | float = -1  # -1 and infinity both mean no limit
    asks: dict[str, float] = field(default_factory=dict)  # resources
    group: str | None = None
    rank: int = 0
    size: int = 0
    call_timeout: float | None = None
    collective_timeout: float | None = None
    is_pinned: bool = False  # to one node, by a hard affinity
    retry_errors: bool = False  # an error that may pass counts as a death


@dataclass
class ProcessRecord:
    """The latest process that asked to start, as it has reported. The `Watchdog` writes it."""

    admissions: int = 0  # how many processes have been let start
    incarnation: int = -1
    pid: int | None = None
    worker_id: str | None = None
    node_id: str | None = None
    gpus: list[str] = field(default_factory=list)  # Ray's ids
    log_file: str = ""  # the name of its standard error among Ray's logs
    born_at: float = 0.0
    ready_at: float | None = None
    was_ever_ready: bool = False  # this process, or an earlier one
    done: str = ""  # to recover it
    check: Check | None = None  # of the state that it was recovered to
    phases: dict[str, float] = field(default_factory=dict)  # the seconds of each part of that
    memory_when_ready: int = 0
    error: str | None = None  # why it could not start or go on, as it reported before it exited
    error_cause: str | None = None
    error_is_final: bool = False
    planned_exit: bool = False  # the driver or the watchdog has asked it to restart


@dataclass
class FailureRecord:
    """The actor's deaths, and what was decided. The `FailureHandler` writes it."""

    deaths: int = 0
    incidents: int = 0  # the deaths that did not follow from a peer's
    streak: list[str | None] = field(default_factory=list)  # see `restart_policy.streak_after`
    start_at: float = 0.0  # the end of its back-off
    memory_needed: int = 0  # after a kill for memory, the headroom that a restore waits for
    memory_deadline: float = 0.0
    lost: str | None = None  # the message for its callers, once it is given up
    lost_cause: str | None = None
    deaths_since_lost: int = 0


@dataclass(frozen=True)
class HangRecord:
    """Why the latest process is being killed as hung. The `HangDetector` writes it."""

    hang: list[str] = field(default_factory=list)  # the evidence
    hung_at: float = 0.0
    stacks: str = ""


@dataclass
class ActorRecord:
    """All that the watchdog knows of one actor. Its file has the parts' fields side by side."""

    name: str
    actor_id: str
    enrolment: Enrolment
    process: ProcessRecord = field(default_factory=ProcessRecord, metadata=documents.INLINE)
    failures: FailureRecord = field(default_factory=FailureRecord, metadata=documents.INLINE)
    detected: HangRecord = field(default_factory=HangRecord, metadata=documents.INLINE)
    open_incidents: list[int] = field(default_factory=list)  # the `IncidentLog` writes these

    @property
    def is_alive(self) -> bool:
        """Whether the watchdog has yet to hear of the latest process's death."""
        return self.failures.deaths == self.process.incarnation

    def state(self, *, run_is_alive: bool) -> ActorState:
        failures, process = self.failures, self.process
        if failures.lost is not None:
            return ActorState.LOST
        if not run_is_alive:
            return ActorState.ENDED
        if process.worker_id is None or failures.deaths > process.incarnation:
            return ActorState.RESTARTING if failures.deaths else ActorState.WAITING
        return ActorState.STARTING if process.ready_at is None else ActorState.READY


@dataclass(frozen=True)
class Membership:
    """The processes of a group that joined one rendezvous, by rank."""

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


def read_actor_records(folder: RunFolder, launch: int) -> list[ActorRecord]:
    paths = sorted(folder.watch(launch).path.glob("[!.]*.json"))
    return list(filter(None, (documents.read(ActorRecord, path) for path in paths)))
