"""Stores snapshots, and the request to go back to one.

A snapshot is the whole job at the end of one step, and needs no replay. Its file is a copy of that
step's mark, written while the actors still save. It is whole once each actor has a checkpoint at
the position that it names, so nothing has to report that the last save is over.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from raykeep import disk
from raykeep.log import ignoring
from raykeep.store import documents
from raykeep.store.documents import UnreadableFile
from raykeep.store.folder import RunFolder
from raykeep.store.mark import Mark, read_whole


def stored_steps(folder: RunFolder) -> list[int]:
    return disk.numbers_in(folder.snapshots)


def newest_first(folder: RunFolder) -> Iterator[Mark]:
    """Yield the marks of the snapshots, whole or not, that are not damaged."""
    for step in reversed(stored_steps(folder)):
        with ignoring(FileNotFoundError, UnreadableFile):
            yield read_whole(folder.snapshot(step))[0]


def is_whole(folder: RunFolder, snapshot: Mark) -> bool:
    positions = snapshot.positions.items()
    return all(at in folder.actor(name).history.checkpoints() for name, at in positions)


def whole(folder: RunFolder) -> Iterator[Mark]:
    return (each for each in newest_first(folder) if is_whole(folder, each))


def newest_before(folder: RunFolder, step: float) -> Mark | None:
    return next((each for each in whole(folder) if each.step < step), None)


def needed(folder: RunFolder, keep: int) -> list[Mark]:
    """Return the last `keep` whole snapshots, and the two newest that may yet become whole."""
    pending: list[Mark] = []
    complete: list[Mark] = []
    for each in newest_first(folder):
        if is_whole(folder, each):
            complete.append(each)
        elif not complete:
            pending.append(each)
    return pending[:2] + complete[:keep]


@dataclass(frozen=True)
class Fallback:
    """A launch has found that the job must go back to its newest snapshot `before` that step."""

    launch: int
    before: int
    actor: str
    reason: str


def read_fallback(folder: RunFolder) -> Fallback | None:
    with ignoring(UnreadableFile):  # the resume finds the reason again
        return documents.read(Fallback, folder.fallback)
    return None


def describe_going_back(finished: int, snapshot: Mark) -> str:
    lost = finished - snapshot.step
    steps = "1 step is" if lost == 1 else f"{lost} steps are"
    cost = f"{steps} lost, and done again" if lost > 0 else "no finished step is lost"
    return f"its snapshot of step {snapshot.step}; {cost}"
