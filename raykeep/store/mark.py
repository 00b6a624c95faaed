"""Stores the mark: the commit record of the last finished step, from which a run resumes.

It has three parts: a line of JSON, a line with the checksum of the other two, and the driver's
state.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import xxhash

from raykeep.errors import RaykeepError
from raykeep.store import documents
from raykeep.store.folder import RunFolder
from raykeep.store.lease import Lease
from raykeep.upgrades.documents import MARK
from raykeep.util import disk
from raykeep.util.log import ignoring


@dataclass(frozen=True)
class Tags:
    """Why a snapshot is kept for longer than the last few are."""

    names: list[str] = field(default_factory=list)  # each until a later snapshot has it
    periodic: int = 0  # if it is one of every Nth step, how many of those are kept
    scores: dict[str, float] = field(default_factory=dict)  # that made it the best, by metric

    def __bool__(self) -> bool:
        return bool(self.names or self.periodic)


@dataclass(frozen=True)
class Health:
    """The state of the guard against divergence. Steps count from 0, snapshots finished steps."""

    healthy: int | None = None  # the last snapshot that healthy steps have followed
    candidate: int | None = None  # a later one, which is yet to be confirmed so
    confirmations: int = 0
    trouble: str = ""  # what is wrong with the last step, in words
    kind: str = ""  # of that: "metric", "weights" or "collapse"
    since: int | None = None  # the first of the troubled steps in a row
    recent: list[tuple[int, float]] = field(default_factory=list)  # of the metric for a collapse
    peak: tuple[float, float, int] | None = None  # its best stretch: mean, deviation and length
    metric: str | None = None


@dataclass(frozen=True)
class Mark:
    FORMAT: ClassVar = MARK

    step: int  # how many are finished
    positions: dict[str, int]  # of each lone actor's journal, and of each group's journals
    early: list[str]  # the actors that were created before the loop
    unnamed: dict[str, int]  # how many actors of each class were given a default name
    versions: list[str]  # the published versions that a resume may need
    metrics_bytes: int
    ranks: dict[str, int] = field(default_factory=dict)  # how many each group has
    stateless: list[str] = field(default_factory=list)  # early ones that a resume may leave out
    servers: list[str] = field(default_factory=list)  # whose calls are in the driver's state
    # For each name whose actor has been killed: how many were made before the loop, and in all.
    lives: dict[str, list[int]] = field(default_factory=dict)
    changes: int = 0  # how many of those in `run.json` the state has been trained under
    tags: Tags = field(default_factory=Tags)
    health: Health = field(default_factory=Health)
    retired: list[str] = field(default_factory=list)  # kept states that a resume may leave out


def _checksum(line: bytes, driver_state: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(line + driver_state).encode()


def write_mark(folder: RunFolder, lease: Lease, mark: Mark, driver_state: bytes) -> None:
    lease.write(folder.mark, encode_mark(mark, driver_state))


def encode_mark(mark: Mark, driver_state: bytes) -> bytes:
    line = documents.encode(mark)
    return b"\n".join([line, _checksum(line, driver_state), driver_state])


def read_whole(path: Path) -> tuple[Mark, bytes]:
    """Return a mark and its driver's state, once their checksum has matched."""
    line, _, rest = disk.read_bytes(path).partition(b"\n")
    checksum, _, driver_state = rest.partition(b"\n")
    if checksum != _checksum(line, driver_state):
        raise documents.UnreadableFile(f"{path} is damaged: its checksum does not match")
    return documents.decode(Mark, line, path), driver_state


def read_mark(folder: RunFolder) -> Mark | None:
    try:
        return read_whole(folder.mark)[0]
    except FileNotFoundError:
        return None


def mark_to_show(folder: RunFolder) -> Mark | None:
    """Read the mark's first line alone, or if that is damaged the newest snapshot's.

    It is cheap however large the driver's state is. Nothing may be deleted on its word.
    """
    try:
        return _first_line(folder.mark)
    except FileNotFoundError:
        return None
    except RaykeepError:
        for path in sorted(folder.snapshots.glob("[0-9]*"), reverse=True):
            with ignoring(FileNotFoundError, RaykeepError):
                return _first_line(path)
        raise


@disk.retried
def _first_line(path: Path) -> Mark:
    with path.open("rb") as file:
        return documents.decode(Mark, file.readline(), path)


def finished_steps(folder: RunFolder) -> int:
    mark = mark_to_show(folder)
    return mark.step if mark else 0


def step_to_show(folder: RunFolder) -> int:
    """Return the count of finished steps, which before the first is where the run counts from."""
    if mark := mark_to_show(folder):
        return mark.step
    with ignoring(OSError, RaykeepError):
        if info := folder.read_info():
            return info.first_step or 0
    return 0
