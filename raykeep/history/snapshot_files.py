"""Makes a run folder out of a snapshot, for a fork, the mirror, or history that is set aside.

Checkpoints, versions and the journals of an ended launch never change, so they are hard-linked.
"""

import bisect
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from raykeep.checkpoint.reader import Checkpoint
from raykeep.store.folder import RunFolder, RunInfo
from raykeep.store.mark import Mark, read_whole
from raykeep.store.states import RunState
from raykeep.util import disk
from raykeep.util.log import ignoring

_BLOCK = 1 << 20


def checkpoints_of(folder: RunFolder, snapshot: Mark) -> list[Path]:
    """Return its actors' checkpoints, and the versions that are stored."""
    own = [folder.actor(name).history.checkpoint(at) for name, at in snapshot.positions.items()]
    versions = (folder.versions / name for name in snapshot.versions)
    return own + [path for path in versions if path.exists()]


def verify(folder: RunFolder, snapshot: Mark, budget: int) -> None:
    """Read every byte of a snapshot, and raise if one is damaged."""
    read_whole(folder.snapshot(snapshot.step))
    for path in checkpoints_of(folder, snapshot):
        Checkpoint(path).verify(budget)


def files_in(path: Path) -> Iterator[Path]:
    """Yield a file, or a folder's files. Unlike a glob, it raises if one goes meanwhile."""
    if not path.is_dir():
        yield path
        return
    for each in sorted(path.iterdir()):
        yield from files_in(each)


def link(source: Path, target: Path, paths: Iterable[Path]) -> None:
    """Give `target` these files of `source`. They are copied if they cannot be hard-linked."""
    made: dict[int, Path] = {}  # by inode, so that copies share what their originals share
    for path in paths:
        (new := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        inode = path.stat().st_ino
        with ignoring(OSError):
            os.link(made.get(inode, path), new)
        if not new.exists():
            copy_start(path, new, path.stat().st_size)
        made[inode] = new


def link_snapshot(source: RunFolder, target: RunFolder, snapshot: Mark) -> None:
    """Give `target` the snapshot's state. It raises if a live run prunes that meanwhile."""
    own = source.snapshot(snapshot.step)
    parts = checkpoints_of(source, snapshot)
    link(source.path, target.path, [file for each in (*parts, own) for file in files_in(each)])
    for each in parts:
        Checkpoint(target.path / each.relative_to(source.path))


def copy_start(source: Path, target: Path, size: int) -> None:
    """Copy a file's first bytes, durably and without filling the page cache."""
    with source.open("rb") as old, target.open("wb") as new:
        while data := old.read(min(_BLOCK, size - new.tell())):
            new.write(data)
            if new.tell() % (16 * _BLOCK) == 0:
                os.fdatasync(new.fileno())
    shutil.copymode(source, target)
    disk.sync(target)
    disk.uncache(target)


def log_sizes(folder: RunFolder, mark: Mark) -> dict[Path, int]:
    """Return how many bytes of the metrics and of the samples there were at the mark."""
    sizes = {folder.metrics: mark.metrics_bytes} if folder.metrics.exists() else {}
    if folder.samples.exists():
        sizes[folder.samples] = _bytes_before(folder.samples, mark.step)
    return sizes


def _bytes_before(path: Path, step: int) -> int:
    """Find the first row of that step or a later one, in rows that are in the order of steps."""
    with path.open("rb") as file:

        def row_from(offset: int) -> int:
            file.seek(max(offset - 1, 0))
            return offset and offset - 1 + len(file.readline())

        def is_later(offset: int) -> bool:
            row_from(offset)
            with ignoring(ValueError, KeyError, TypeError):  # it is torn, or there is none
                return bool(json.loads(file.readline())["step"] >= step)
            return True

        return row_from(bisect.bisect_left(range(path.stat().st_size), True, key=is_later))


def info_at(info: RunInfo, mark: Mark) -> RunInfo:
    """Return the `run.json` of a run that stands at the mark, with its config as it was then."""
    return RunInfo(info.launch, RunState.STOPPED, info.driver_pid).going_on_from(
        info.after_changes(mark.changes)
    )


def put_in_place(draft: Path, path: Path) -> None:
    """Rename a folder once all that it holds would outlive a power cut."""
    for each in (*draft.rglob("*"), draft):
        disk.sync(each)
    draft.rename(path)
    disk.sync(path.parent)
