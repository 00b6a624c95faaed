"""Finds the directory on a local disk that the fast tier uses when it has no memory."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from raykeep.errors import RaykeepError
from raykeep.fast_tier import rules
from raykeep.util import disk

_MOUNTS = Path("/proc/self/mountinfo")
_IN_MEMORY = re.compile(r"(dev)?tmpfs|ramfs|rootfs|hugetlbfs")
_REMOTE = re.compile(
    r"nfs\d?|cifs|smb3|lustre|gpfs|ceph|beegfs|wekafs|panfs|afs|9p|virtiofs"
    r"|fuse(\.(?!fuse-overlayfs).*)?"
)


def given(local_dir: object) -> Path | None:
    """Return the absolute path of a user's `local_dir`. Raises if it will not do on this node."""
    if local_dir is None:
        return None
    if not isinstance(local_dir, str | os.PathLike) or local_dir == "":
        raise RaykeepError(f"local_dir must be the path of a directory, not {local_dir!r:.80}")
    return directory(disk.local_path(local_dir).absolute())


def directory(local_dir: Path | None, mounts: Path = _MOUNTS) -> Path:
    """Return `local_dir`, or else the first usual place that will do. Raises if there is none."""
    if local_dir is not None:
        if problem := _problem_of(local_dir, mounts):
            raise RaykeepError(
                f"local_dir {local_dir} {problem}; the fast tier needs a directory on a local disk"
            )
        return local_dir
    problems = []
    for path in dict.fromkeys([Path(os.environ.get("TMPDIR") or "/tmp"), Path("/var/tmp")]):
        if not (problem := _problem_of(path, mounts)):
            return path
        problems.append(f"{path} {problem}")
    raise RaykeepError(f"{', and '.join(problems)}; set local_dir to a directory on a local disk")


def room(path: Path, run_folder: Path, size: int) -> rules.Room:
    """Return the room in `path` for a tier of `size` bytes, whose checkpoints are no larger."""
    _, used, free = shutil.disk_usage(path)
    nearest = next(each for each in (run_folder, *run_folder.parents) if os.path.exists(each))
    return rules.on_disk(used, free, size if nearest.stat().st_dev == path.stat().st_dev else 0)


def _problem_of(path: Path, mounts: Path) -> str | None:
    try:
        if not path.is_dir():
            return "is not a directory" if path.exists() else "does not exist"
        kind = file_system(path.resolve(), mounts)
        if _IN_MEMORY.fullmatch(kind):
            return f"is in memory ({kind})"
        if _REMOTE.fullmatch(kind):
            return f"is on a network file system ({kind})"
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        return f"cannot be written ({error.strerror})"
    return None


def file_system(path: Path, mounts: Path = _MOUNTS) -> str:
    """Return the type of the deepest mount above `path`. A later one hides an earlier."""
    kinds = {}
    for line in os.fsdecode(mounts.read_bytes()).splitlines():
        mount, _, source = line.partition(" - ")
        point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), mount.split(" ")[4])
        kinds[Path(point)] = source.split(" ")[0]
    return next((kinds[each] for each in (path, *path.parents) if each in kinds), "")
