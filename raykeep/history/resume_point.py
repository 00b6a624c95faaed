"""Chooses what a launch goes on from: the mark, or a snapshot where that cannot be trusted."""

import math
from dataclasses import dataclass
from pathlib import Path

from raykeep.store import snapshots
from raykeep.store.documents import UnreadableFile
from raykeep.store.folder import History, RunFolder
from raykeep.store.mark import Mark, read_whole
from raykeep.util import disk


@dataclass(frozen=True)
class ResumePoint:
    mark: Mark
    driver_state: bytes
    last: Mark | None  # the mark of the last finished step; None if it is damaged
    finished: int  # steps, before going back
    reason: str | None = None  # for going back to a snapshot

    def going_back(self, folder: RunFolder, before: float, reason: str) -> "ResumePoint | None":
        """Return the newest snapshot before that step, if there is one."""
        return _snapshot(folder, before, self.last, self.finished, reason)

    def spared(self, folder: RunFolder) -> frozenset[Path]:
        """Return the checkpoints not to prune yet. A disk that damaged the mark may do so again."""
        return frozenset(() if self.last else folder.actors.glob("*/checkpoints/*"))


def _snapshot(
    folder: RunFolder, before: float, last: Mark | None, finished: int, reason: str
) -> ResumePoint | None:
    if (found := snapshots.newest_before(folder, before)) is None:
        return None
    return ResumePoint(*read_whole(folder.snapshot(found.step)), last, finished, reason)


def resume_point(folder: RunFolder) -> ResumePoint | None:
    """None for a run that has finished no step, and so starts over."""
    try:
        mark, driver_state = read_whole(folder.mark)
    except FileNotFoundError:
        return None
    except UnreadableFile as error:
        if point := _snapshot(folder, math.inf, None, _rows_of_metrics(folder), str(error)):
            return point
        raise
    point = ResumePoint(mark, driver_state, mark, mark.step)
    if request := snapshots.read_fallback(folder):
        reason = f"{request.actor}: {request.reason}"
        return point.going_back(folder, request.before, reason) or point
    return point


def _rows_of_metrics(folder: RunFolder) -> int:
    if not folder.metrics.exists():
        return 0
    with folder.metrics.open("rb") as file:
        return sum(1 for _ in file)


def clear_leftovers(folder: RunFolder, resume: ResumePoint | None) -> None:
    """Remove the last launch's temporary files, and the work after the last finished step.

    It leaves what the mark or any snapshot needs, as this launch may yet be refused.
    """
    stale = {folder.watch(0).parent, *folder.actors.glob("*/rehearsal")}
    if resume is None:
        stale |= {folder.actors, folder.versions, folder.snapshots}
        for path in (folder.step_times, folder.fallback):
            path.unlink(missing_ok=True)
    elif resume.last is not None:
        marks = [resume.last, *snapshots.newest_first(folder)]
        sizes: dict[str, int] = {}
        for mark in marks:
            sizes |= {n: max(mark.ranks.get(n, 1), sizes.get(n, 1)) for n in mark.positions}
        stale |= {path for path in folder.actors.glob("*") if path.is_dir()}
        for name, size in sizes.items():
            history = folder.actor(name).history
            stale.discard(history.path)
            stale |= {History(history.path, r).journal for r in history.ranks() if r >= size}
        needed = {name for mark in marks for name in mark.versions}
        stale |= {path for path in folder.versions.glob("*") if path.name not in needed}
    for path in stale:
        disk.remove_tree(path)
