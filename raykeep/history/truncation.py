"""Drops from a run folder what came after the mark or the snapshot that the run goes on from."""

from collections.abc import Callable
from pathlib import Path

from raykeep.history.resume_point import ResumePoint
from raykeep.store import snapshots
from raykeep.store.folder import History, RunFolder
from raykeep.store.lease import Lease
from raykeep.store.mark import Mark
from raykeep.util import disk, jsonl


def truncate(
    folder: RunFolder,
    lease: Lease,
    mark: Mark,
    *,
    is_snapshot: bool,
    is_new: Callable[[str], bool] = lambda version: False,
) -> None:
    """Make the run stand at `mark`. Published versions of this launch, by `is_new`, stay.

    A kill anywhere leaves a whole run: no snapshot is ever later than the mark, nothing that the
    mark needs goes before the mark does, and the request goes last. Each actor cuts its own
    journal and checkpoints when it resumes. Step times stay, as they give the cost of lost steps.
    """
    for step in snapshots.stored_steps(folder):
        if step > mark.step:
            lease.remove(folder.snapshot(step))
    if is_snapshot:
        lease.write(folder.mark, disk.read_bytes(folder.snapshot(mark.step)))
    # A later version would be taken for the one that the same step publishes again.
    for path in _unneeded_versions(folder, [mark, *snapshots.newest_first(folder)]):
        if not path.name.startswith(".") and not is_new(path.name):  # a hidden one is being written
            lease.remove(path)
    jsonl.truncate(folder.metrics, mark.metrics_bytes)
    lease.remove(folder.fallback)
    lease.remove(folder.rollback)
    disk.sync(folder.path)


def clear_leftovers(folder: RunFolder, resume: ResumePoint | None) -> None:
    """Remove the last launch's temporary files, and the work after the last finished step.

    It leaves what the mark or any snapshot needs, as this launch may yet be refused.
    """
    stale = {folder.watch(0).path.parent, *folder.actors.glob("*/rehearsal")}
    if resume is None:
        stale |= {folder.actors, folder.versions, folder.snapshots}
        for path in (folder.step_times, folder.fallback):
            path.unlink(missing_ok=True)
    elif resume.last is not None:
        marks = [resume.last, *snapshots.newest_first(folder)]
        stale |= _unneeded_journals(folder, marks) | _unneeded_versions(folder, marks)
    for path in stale:
        disk.remove_tree(path)


def _unneeded_journals(folder: RunFolder, marks: list[Mark]) -> set[Path]:
    """Return the folders of the actors that no mark has, and the journals of such ranks."""
    stale = {path for path in folder.actors.glob("*") if path.is_dir()}
    for name in {name for mark in marks for name in mark.positions}:
        size, history = max(mark.ranks.get(name, 1) for mark in marks), folder.actor(name).history
        stale.discard(history.path)
        stale |= {History(history.path, rank).journal for rank in history.ranks() if rank >= size}
    return stale


def _unneeded_versions(folder: RunFolder, marks: list[Mark]) -> set[Path]:
    needed = {name for mark in marks for name in mark.versions}
    return {path for path in folder.versions.glob("*") if path.name not in needed}
