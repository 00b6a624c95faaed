"""Finds a run's snapshots, and says which of them are kept.

A snapshot is the whole job at the end of one step, and needs no replay. Its file is a copy of that
step's mark, written while the actors still save. It is whole once each actor has a checkpoint at
the position that it names, so nothing has to report that the last save is over.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from raykeep.errors import RaykeepError
from raykeep.store.documents import UnreadableFile
from raykeep.store.folder import RunFolder
from raykeep.store.mark import Mark, read_mark, read_whole
from raykeep.util import disk
from raykeep.util.log import ignoring

BEST = "best"  # the name of the one with the best value of a metric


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
    """Return the last `keep` whole snapshots, the kept ones, and two that may yet become whole."""
    last = _last_mark(folder)  # first, as a later mark needs no snapshot that is older
    pending: list[Mark] = []
    complete: list[Mark] = []
    for each in newest_first(folder):
        if is_whole(folder, each):
            complete.append(each)
        elif not complete:
            pending.append(each)
    steps = kept_steps(complete, last)
    return pending[:2] + complete[:keep] + [each for each in complete[keep:] if each.step in steps]


def _last_mark(folder: RunFolder) -> Mark | None:
    with ignoring(UnreadableFile):
        return read_mark(folder)
    return None


def holders(marks: Sequence[Mark]) -> dict[str, Mark]:
    """Return the snapshot that has each name. Here and below, `marks` are newest first."""
    return {name: each for each in reversed(marks) for name in each.tags.names}


def _periodic(marks: Sequence[Mark]) -> set[int]:
    found = [each for each in marks if each.tags.periodic]
    return {each.step for each in found[: found[0].tags.periodic]} if found else set()


def kept_steps(marks: Sequence[Mark], last: Mark | None) -> set[int]:
    """Return the steps of those that are kept for a tag, or for the guard as of the `last` mark."""
    health = (last or marks[0]).health if marks else None
    guarded = {health.healthy, health.candidate} if health else set()
    tagged = _periodic(marks) | {each.step for each in holders(marks).values()}
    return tagged | {each.step for each in marks if each.step in guarded}


def listing(folder: RunFolder, last: Mark | None) -> list[dict[str, Any]]:
    """Describe the whole snapshots up to the `last` mark, oldest first, as `status` does."""
    marks = [each for each in whole(folder) if last is None or each.step <= last.step]
    named, periodic = holders(marks), _periodic(marks)
    return [
        {
            "step": each.step,
            "names": [name for name in each.tags.names if named[name] is each],
            "periodic": each.step in periodic,
            "scores": each.tags.scores if named.get(BEST) is each else {},
            "last_healthy": last is not None and last.health.healthy == each.step,
        }
        for each in reversed(marks)
    ]


def describe(listed: dict[str, Any]) -> str:
    """Put one entry of the listing into words."""
    notes = [*listed["names"], *(f"{key} {v:.4g}" for key, v in listed["scores"].items())]
    if listed["last_healthy"]:
        notes.append("the last healthy")
    return f"{listed['step']} ({', '.join(notes)})" if notes else str(listed["step"])


def find(folder: RunFolder, wanted: str | None) -> Mark:
    """Return the snapshot of that step or name, or with None the last healthy one."""
    listed = listing(folder, _last_mark(folder))
    for each in reversed(listed):
        if wanted is None:
            matches = each["last_healthy"]
        else:
            matches = int(wanted) == each["step"] if wanted.isdecimal() else wanted in each["names"]
        if matches:
            with ignoring(FileNotFoundError):  # a live run has just pruned it
                return read_whole(folder.snapshot(each["step"]))[0]
    what = "that is known to be healthy"
    if wanted is not None:
        what = f"of step {wanted}" if wanted.isdecimal() else f"named {wanted!r}"
    others = f"--step takes {', '.join(map(describe, listed))}" if listed else "it has none at all"
    raise RaykeepError(f"{folder.path} has no snapshot {what}; {others}")
