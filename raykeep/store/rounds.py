"""Stores what the supervisors of a job's nodes tell each other through the run folder.

A round is one start of the command on every node. Each node has a file in the round's folder, which
only it writes, and holds a lock beside it. A free lock with no last word shows a lost node, with no
clock involved.
"""

from dataclasses import dataclass, field
from pathlib import Path

from raykeep.store import documents
from raykeep.store.folder import RunFolder
from raykeep.store.launching import Files
from raykeep.store.states import RunState
from raykeep.store.stop import StopRequest
from raykeep.util import disk, lock
from raykeep.util.log import ignoring

# For the hook in a launched command: the names of its node's checkpoints, the offered one first.
OFFERS_VARIABLE = "RAYKEEP_OFFERS"
ACROSS_NODES = "across nodes"  # the hook's word for a process group with ranks on other nodes


@dataclass(frozen=True)
class Place:
    """How many nodes a job has, and which this one is if the command says."""

    fewest: int
    most: int
    node: int | None = None


@dataclass(frozen=True)
class Report:
    """How one node's command has ended."""

    state: RunState
    code: int
    cause: str
    evidence: list[str]
    time: float
    actor: str | None = None
    rank: int | None = None
    step: int | None = None
    doing: str | None = None
    is_final: bool = False  # the job has said so itself
    is_an_effect: bool = False  # its link to a peer broke, or it was ended for a peer's sake


@dataclass(frozen=True)
class Member:
    """One node in one round."""

    node: int
    host: str
    command_hash: str
    place: Place
    checkpoints: list[str] = field(default_factory=list)  # the finished ones' names, newest first
    goes_on: bool = False  # from one of them, as its job is not a new one
    chosen: list[str] | None = None  # the one that it was started with, or none
    stop: StopRequest | None = None
    report: Report | None = None
    has_left: bool = False
    reason: str | None = None  # why it would not restart

    def __str__(self) -> str:
        return f"node {self.node} ({self.host})"


@dataclass(frozen=True)
class Round:
    folder: RunFolder
    number: int

    @classmethod
    def latest(cls, folder: RunFolder) -> "Round":
        return cls(folder, max(disk.numbers_in(folder.rounds), default=0))

    @property
    def path(self) -> Path:
        return self.folder.rounds / f"{self.number:012d}"

    def later(self, by: int = 1) -> "Round":
        return Round(self.folder, self.number + by)

    def lock_of(self, node: int) -> Path:
        return self.path / f"{node}.lock"

    def write(self, member: Member) -> None:
        documents.write(self.path / f"{member.node}.json", member, durable=False)

    def members(self) -> list[tuple[Member, bool]]:
        """Return each, and whether it was alive just before its file was read."""
        found = []
        for node in sorted(int(path.stem) for path in self.path.glob("[0-9]*.json")):
            is_alive = lock.is_held(self.lock_of(node))
            if member := documents.read_if_sound(Member, self.path / f"{node}.json", OSError):
                found.append((member, is_alive))
        return found


def folder_of_node(folder: RunFolder, node: int) -> RunFolder:
    return RunFolder(Files(folder.supervisor).nodes / str(node)) if node else folder


def shared_folder_of(folder: RunFolder) -> RunFolder:
    """Return the run folder that a further node's folder is in, or else the folder itself."""
    above = RunFolder(folder.path.parent.parent.parent)
    return above if folder.path.parent == Files(above.supervisor).nodes else folder


def last_members(folder: RunFolder) -> list[Member]:
    """Return the nodes of the last job that had several, also one that missed its last round."""
    with ignoring(OSError):
        latest = Round.latest(folder)
        by_node = {e.node: e for each in (latest.later(-1), latest) for e, _ in each.members()}
        return [by_node[node] for node in sorted(by_node)]
    return []


def folders_of_nodes(folder: RunFolder) -> list[RunFolder]:
    """Return the run folder, and those of any further nodes."""
    return [folder, *map(RunFolder, sorted(Files(folder.supervisor).nodes.glob("[0-9]*")))]


def folder_to_show(folder: RunFolder) -> RunFolder:
    """Return the folder of the node that speaks for the job, which is usually the first.

    On a further node's own disk there is no first, and the steps may be printed on another.
    """
    latest = [folder_of_node(folder, each.node) for each in last_members(folder)]

    def fitness(each: RunFolder) -> tuple[bool, bool]:
        return lock.is_held(each.supervisor_lock), each.step_count.exists()

    return max(latest, key=fitness, default=folder)
