"""Tells a node's local disks from its memory and from network file systems."""

import os
import re
import tempfile
from pathlib import Path

TABLE = Path("/proc/self/mountinfo")
_IN_MEMORY = re.compile(r"(dev)?tmpfs|ramfs|rootfs|hugetlbfs")
_REMOTE = re.compile(
    r"nfs\d?|cifs|smb3|lustre|gpfs|ceph|beegfs|wekafs|panfs|afs|9p|virtiofs"
    r"|fuse(\.(?!fuse-overlayfs).*)?"
)


def temporary_folders() -> list[Path]:
    """Return the usual places on a local disk, the best first. Each may be on none."""
    return [*dict.fromkeys([Path(os.environ.get("TMPDIR") or "/tmp"), Path("/var/tmp")])]


def is_a_local_disk(kind: str) -> bool:
    return not (_IN_MEMORY.fullmatch(kind) or _REMOTE.fullmatch(kind))


def may_be_a_bucket(kind: str) -> bool:
    """There each sync may upload the whole file, and a mapped file may lose its pages."""
    return kind.startswith("fuse") and not is_a_local_disk(kind)


def problem_of(path: Path, mounts: Path = TABLE) -> str | None:
    """Say why `path` is not a folder on a local disk that can be written, if it is not."""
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


def file_system(path: Path, mounts: Path = TABLE) -> str:
    """Return the type of the deepest mount above `path`. A later one hides an earlier."""
    kinds = {}
    for line in os.fsdecode(mounts.read_bytes()).splitlines():
        mount, _, source = line.partition(" - ")
        point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), mount.split(" ")[4])
        kinds[Path(point)] = source.split(" ")[0]
    return next((kinds[each] for each in (path, *path.parents) if each in kinds), "")
