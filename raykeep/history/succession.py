"""Ends a run for good, so that a new one takes its folder and continues its metrics."""

from raykeep.store.folder import RunFolder
from raykeep.store.mark import read_mark
from raykeep.store.predecessors import Predecessors, write_predecessors
from raykeep.util import disk, jsonl


def make_way(folder: RunFolder) -> None:
    """Give up the run's state, which the next launch deletes. The caller holds the lock."""
    if (mark := read_mark(folder)) is None:
        return
    write_predecessors(folder, Predecessors(mark.step, mark.metrics_bytes))
    jsonl.truncate(folder.metrics, mark.metrics_bytes)
    for path in (folder.rollback, folder.mark):
        path.unlink(missing_ok=True)
    disk.sync(folder.path)
