"""Starts a new run folder from a snapshot. It appears whole, and needs nothing of its parent."""

import glob
import uuid
from dataclasses import replace

from raykeep.errors import RaykeepError
from raykeep.history import snapshot_files
from raykeep.store import documents
from raykeep.store.folder import RunFolder, RunInfo
from raykeep.store.lineage import Origin
from raykeep.store.mark import Mark
from raykeep.util import disk


def fork(parent: RunFolder, info: RunInfo, snapshot: Mark, new: RunFolder, budget: int) -> None:
    """The parent may be running, and is only read."""
    if new.path.is_relative_to(parent.path):
        raise RaykeepError(f"{new.path} lies inside {parent.path}, and would be deleted with it")
    if new.path.exists() and (not new.path.is_dir() or any(new.path.iterdir())):
        raise RaykeepError(f"{new.path} is not empty; a fork needs a new folder")
    prefix = f".{new.path.name}.partial-"
    for stale in new.path.parent.glob(f"{glob.escape(prefix)}*"):  # of a fork that was killed
        disk.remove_tree(stale)
    draft = RunFolder(new.path.with_name(prefix + uuid.uuid4().hex[:8]))
    draft.path.mkdir(mode=0o700, parents=True)
    try:
        snapshot_files.link_snapshot(parent, draft, snapshot)
        snapshot_files.verify(draft, snapshot, budget)
        for path, size in snapshot_files.log_sizes(parent, snapshot).items():
            snapshot_files.copy_start(path, draft.path / path.name, size)
        disk.replace_file(draft.mark, draft.snapshot(snapshot.step).read_bytes())
        info = snapshot_files.info_at(info, snapshot)
        origin = Origin(str(parent.path), snapshot.step)
        documents.write(
            draft.info, replace(info, id=uuid.uuid4().hex, rollbacks=[], forked_from=origin)
        )
        snapshot_files.put_in_place(draft.path, new.path)
    finally:
        disk.remove_tree(draft.path)
