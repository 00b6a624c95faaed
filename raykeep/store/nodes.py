"""Stores what each node's probe reports: the node as it is now, and the evidence of each exit."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, ClassVar

from raykeep.store import documents
from raykeep.store.folder import RunFolder
from raykeep.upgrades.documents import NODE_REPORT


class WaitsFor(IntEnum):
    """What holds a call up, from the likeliest cause of a hang to the least likely."""

    GIL = 0  # a thread that keeps it
    THREAD = 1  # one that computes, sleeps, or waits for a lock or a socket
    AWAITABLE = 2  # a task's sleep, socket or future
    SIGNAL = 3  # a task's lock, event or queue
    LATER_CALL = 4  # an event or a queue that is the actor's own attribute, as in a pause
    RAY = 5  # another actor, or a task

    @property
    def blocks_a_thread(self) -> bool:
        return self <= WaitsFor.THREAD

    @property
    def may_be_the_cause(self) -> bool:
        return self <= WaitsFor.SIGNAL


@dataclass(frozen=True)
class Wait:
    """Of the long calls in one process, the one that is likeliest to have hung."""

    call: str  # its id, or one of the two below if the process holds the GIL and cannot say
    method: str
    waits_for: WaitsFor
    seconds: float
    usual_seconds: float | None = None  # the longest such wait of its method, in this process
    is_overtaken: bool = False  # by a later call of its method
    place: str = ""  # the user's function, file and line
    stacks: str = ""
    runs_python: bool = False  # a thread keeps the interpreter busy, as no work on tensors does


SOME_CALL, A_FIRST_CALL = "a call", "a call that its process began with"


@dataclass(frozen=True)
class PlainWorker:
    """A Ray worker that runs a task, or an actor that is not kept."""

    pid: int
    name: str
    idle_seconds: float


@dataclass(frozen=True)
class ProcessSample:
    """One actor's process, with its children."""

    worker_id: str
    pid: int
    memory: int  # bytes that the kernel cannot drop, with each shared page counted once
    threads: int
    gpu_memory: int | None = None
    stopped_seconds: float = 0.0
    # Of the call in flight:
    call: str | None = None
    doing: str = ""
    seconds: float = 0.0
    usual_seconds: float | None = None  # the longest earlier call of its method
    still_seconds: float = 0.0
    collectives: int | None = None  # how many a rank has begun, if it can say
    stacks: str = ""
    in_collectives: bool = False  # the call has begun some
    stalled_seconds: float = 0.0  # see `activity.Stall`; of an idle one, since its last call
    is_busy: bool = False  # its thread has used a core meanwhile
    # Of all its calls, as in `rules.stalls`:
    quiet_seconds: float = 0.0  # since their last progress
    idle_seconds: float = 0.0  # since it last worked
    wait: Wait | None = None


@dataclass(frozen=True)
class NodeReport:
    FORMAT: ClassVar = NODE_REPORT

    node_id: str
    host: str
    pid: int
    time: float
    readings: dict[str, Any]
    actors: dict[str, ProcessSample]
    plain_workers: list[PlainWorker] = field(default_factory=list)


@dataclass(frozen=True)
class ExitReport:
    """The probe's evidence of one process's exit. Any of it may be missing."""

    time: float
    wait_status: int | None = None
    oom_kills: int = 0  # how far the count rose at that moment
    oom_counter: str = ""  # whose count it is
    kernel_log: list[str] = field(default_factory=list)  # the lines about this process
    others_killed: bool = False  # the kernel's log names another as the victim
    stderr: str = ""  # from its last seconds
    shm_free: int | None = None
    memory_limit: int | None = None
    memory_curve: list[list[int | float]] = field(default_factory=list)  # time, the actor, the node
    # For each actor on the node: its least memory in the last minute, its latest, and its pids.
    neighbours: dict[str, tuple[int, int, list[int]]] = field(default_factory=dict)
    fast_tier: int = 0  # the memory that it last held, which the curve leaves out


def read_reports(folder: RunFolder, launch: int) -> list[NodeReport]:
    paths = sorted(folder.watch(launch).path.glob("nodes/*/report.json"))
    return list(filter(None, (documents.read(NodeReport, path) for path in paths)))
