"""Stores what each node's probe reports: the node as it is now, and the evidence of each exit."""

from dataclasses import dataclass, field
from typing import Any

from raykeep.store import documents
from raykeep.store.folder import RunFolder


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


@dataclass(frozen=True)
class NodeReport:
    node_id: str
    host: str
    pid: int
    time: float
    readings: dict[str, Any]
    actors: dict[str, ProcessSample]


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
