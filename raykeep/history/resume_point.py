"""Chooses what a launch goes on from: the mark, or a snapshot where that cannot be trusted."""

import json
import math
import time
from dataclasses import dataclass, replace
from pathlib import Path

from raykeep.errors import RaykeepError
from raykeep.history.request import describe_going_back, read_request
from raykeep.store import documents, snapshots
from raykeep.store.documents import UnreadableFile
from raykeep.store.folder import RunFolder, RunInfo
from raykeep.store.lineage import RECOVERY, Rollback
from raykeep.store.mark import Mark, read_whole
from raykeep.store.predecessors import read_predecessors
from raykeep.store.warnings import RunWarning, warning_paths
from raykeep.util.log import ignoring


@dataclass(frozen=True)
class ResumePoint:
    mark: Mark
    driver_state: bytes
    last: Mark | None  # the mark of the last finished step; None if it is damaged
    finished: int  # steps, before going back
    reason: str | None = None  # for going back to a snapshot

    @property
    def steps_lost(self) -> int:
        return max(self.finished - self.mark.step, 0)

    def going_back(self, folder: RunFolder, before: float, reason: str) -> "ResumePoint | None":
        """Return the newest snapshot before that step, if there is one."""
        return _snapshot(folder, before, self.last, self.finished, reason)

    def spared(self, folder: RunFolder) -> frozenset[Path]:
        """Return the checkpoints not to prune yet. A disk that damaged the mark may do so again."""
        return frozenset(() if self.last else folder.actors.glob("*/checkpoints/*"))

    def record(self, launch: int) -> Rollback:
        """Return what `run.json` keeps of this launch's going back."""
        going_back = describe_going_back(self.finished, self.mark)
        text = f"{self.reason}. The job goes back to {going_back}"
        return Rollback(self.mark.step, self.finished, time.time(), RECOVERY, launch - 1, text)


def resume_point(folder: RunFolder) -> ResumePoint | None:
    """None for a run that has finished no step, and so starts over."""
    try:
        mark, driver_state = read_whole(folder.mark)
    except FileNotFoundError:
        # A single row may be of a step that was never committed.
        if _rows_of_metrics(folder, read_predecessors(folder).metrics_bytes) > 1:
            raise _missing_mark(folder) from None
        return None
    except UnreadableFile as error:
        if point := _snapshot(folder, math.inf, None, _steps_in_metrics(folder), str(error)):
            return point
        raise
    point = ResumePoint(mark, driver_state, mark, mark.step)
    if request := read_request(folder):
        reason = f"{request.actor}: {request.reason}"
        return point.going_back(folder, request.step + 1, reason) or point
    return point


def withdraw_unfinished(folder: RunFolder, earlier: RunInfo, point: ResumePoint) -> RunInfo:
    """Take back the last launch's word that it went back, if it was killed before it had.

    This launch will say so itself, and the lost steps must count once. Returns the new `run.json`.
    """
    if earlier.first_step is not None or not earlier.rollbacks:
        return earlier
    *others, last = earlier.rollbacks
    if (last.by, last.launch + 1, last.from_step) != (RECOVERY, earlier.launch, point.finished):
        return earlier
    for path in warning_paths(folder, earlier.launch):
        with ignoring(UnreadableFile):
            if (warning := documents.read(RunWarning, path)) and warning.kind == "went_back":
                path.unlink()
    return replace(earlier, rollbacks=others)


def _snapshot(
    folder: RunFolder, before: float, last: Mark | None, finished: int, reason: str
) -> ResumePoint | None:
    if (found := snapshots.newest_before(folder, before)) is None:
        return None
    return ResumePoint(*read_whole(folder.snapshot(found.step)), last, finished, reason)


def _rows_of_metrics(folder: RunFolder, offset: int = 0) -> int:
    if not folder.metrics.exists():
        return 0
    with folder.metrics.open("rb") as file:
        file.seek(offset)
        return sum(1 for _ in file)


def _steps_in_metrics(folder: RunFolder) -> int:
    first = 0
    with ignoring(OSError, ValueError, KeyError), folder.metrics.open("rb") as file:
        first = json.loads(file.readline())["step"]
    return first + _rows_of_metrics(folder)


def _missing_mark(folder: RunFolder) -> RaykeepError:
    text = f"{folder.mark} is missing, and the run cannot be resumed without it"
    if snapshot := snapshots.newest_before(folder, math.inf):
        text += f"; to go on from step {snapshot.step}, copy {folder.snapshot(snapshot.step)} there"
    return RaykeepError(text)
