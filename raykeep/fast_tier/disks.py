"""Finds the directory on a local disk that the fast tier uses when it has no memory."""

import os
import shutil
from pathlib import Path

from raykeep.errors import RaykeepError
from raykeep.fast_tier import rules
from raykeep.util import disk
from raykeep.util.mounts import TABLE, problem_of, temporary_folders


def given(local_dir: object) -> Path | None:
    """Return the absolute path of a user's `local_dir`. Raises if it will not do on this node."""
    if local_dir is None:
        return None
    if not isinstance(local_dir, str | os.PathLike) or local_dir == "":
        raise RaykeepError(f"local_dir must be the path of a directory, not {local_dir!r:.80}")
    return directory(disk.local_path(local_dir).absolute())


def directory(local_dir: Path | None, mounts: Path = TABLE) -> Path:
    """Return `local_dir`, or else the first usual place that will do. Raises if there is none."""
    if local_dir is not None:
        if problem := problem_of(local_dir, mounts):
            raise RaykeepError(
                f"local_dir {local_dir} {problem}; the fast tier needs a directory on a local disk"
            )
        return local_dir
    problems = []
    for path in temporary_folders():
        if not (problem := problem_of(path, mounts)):
            return path
        problems.append(f"{path} {problem}")
    raise RaykeepError(f"{', and '.join(problems)}; set local_dir to a directory on a local disk")


def room(path: Path, run_folder: Path, size: int) -> rules.Room:
    """Return the room in `path` for a tier of `size` bytes, whose checkpoints are no larger."""
    _, used, free = shutil.disk_usage(path)
    nearest = next(each for each in (run_folder, *run_folder.parents) if os.path.exists(each))
    return rules.on_disk(used, free, size if nearest.stat().st_dev == path.stat().st_dev else 0)
