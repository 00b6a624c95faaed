"""Carries out a rollback, and sets the later history aside as a run folder of its own.

Writing the request is the commit. Each step after it can be repeated and leaves a whole run, and
whoever next takes the folder's lock finishes them.
"""

import shutil
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from raykeep.errors import RaykeepError
from raykeep.history import snapshot_files
from raykeep.history.request import read_request
from raykeep.history.truncation import truncate
from raykeep.store import documents, snapshots
from raykeep.store.folder import RunFolder, RunInfo
from raykeep.store.lease import Lease
from raykeep.store.lineage import RECOVERY, Rollback
from raykeep.store.mark import Mark, read_whole
from raykeep.store.mirror_state import read_mirror_state
from raykeep.store.states import RunState
from raykeep.util import disk, jsonl
from raykeep.util.log import ignoring

_RESULTS = "model", "adapter"


def complete(folder: RunFolder, lease: Lease) -> Rollback | None:
    """Carry out the requested rollback, if there is one. No launch may be running."""
    request, info = read_request(folder), folder.read_info()
    if request is None or request.by == RECOVERY or info is None:
        return None
    try:
        snapshot, _ = read_whole(folder.snapshot(request.step))
    except (FileNotFoundError, documents.UnreadableFile) as error:
        raise RaykeepError(
            f"{folder.path} cannot be rolled back to step {request.step}: {error}. "
            f"Delete {folder.rollback} to go on without that"
        ) from error
    aside = folder.path / str(request.set_aside)
    if not aside.exists():
        _set_aside(folder, info, snapshot, RunFolder(lease.scratch("aside")), aside)
    if (rollback := request.record()) not in info.rollbacks:
        info = replace(info, rollbacks=[*info.rollbacks, rollback])
        lease.write(folder.info, documents.encode(snapshot_files.info_at(info, snapshot)) + b"\n")
    if (mirror := read_mirror_state(folder)) and (mirror.step or 0) > snapshot.step:
        note = "holds the history from before the rollback, until the next launch uploads"
        lease.write(folder.mirror, documents.encode(replace(mirror, step=None, error=note)))
    # The script writes these, so they are touched only here, where a copy has been set aside.
    for name in _RESULTS:
        lease.remove(folder.path / name)
    if folder.samples.exists():
        jsonl.truncate(folder.samples, snapshot_files.log_sizes(folder, snapshot)[folder.samples])
    truncate(folder, lease, snapshot, is_snapshot=True)
    return rollback


def _set_aside(
    folder: RunFolder, info: RunInfo, snapshot: Mark, draft: RunFolder, path: Path
) -> None:
    later = (
        file for each in _history_from(folder, snapshot) for file in snapshot_files.files_in(each)
    )
    snapshot_files.link(folder.path, draft.path, later)
    for log in (folder.metrics, folder.samples, folder.step_times):
        with ignoring(FileNotFoundError):
            shutil.copy(log, draft.path)
    state = RunState.STOPPED if info.state == RunState.RUNNING else info.state
    documents.write(draft.info, replace(info, id=uuid.uuid4().hex, state=state))
    path.parent.mkdir(exist_ok=True)
    snapshot_files.put_in_place(draft.path, path)
    disk.sync(folder.path)


def _history_from(folder: RunFolder, snapshot: Mark) -> Iterator[Path]:
    """Yield what the run holds, without that which only its earlier snapshots need."""
    results = (folder.path / name for name in _RESULTS)
    yield from (path for path in (folder.mark, *results) if path.exists())
    marks = list(snapshots.newest_first(folder))
    later = [each for each in marks if each.step >= snapshot.step]
    yield from (folder.snapshot(each.step) for each in later)
    earlier = {path for each in marks for path in snapshot_files.checkpoints_of(folder, each)}
    with ignoring(FileNotFoundError, documents.UnreadableFile):
        later.append(read_whole(folder.mark)[0])
    earlier -= {path for each in later for path in snapshot_files.checkpoints_of(folder, each)}
    stored = *folder.actors.glob("*/checkpoints/*"), *folder.versions.glob("[!.]*")
    yield from (path for path in stored if path not in earlier)
    yield from folder.actors.glob("*/journal*")
