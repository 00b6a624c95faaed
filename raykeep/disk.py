"""Writes, replaces and removes files so that a kill or a power cut leaves nothing half done."""

import ctypes
import errno
import os
import shutil
import uuid
from pathlib import Path

from raykeep.log import ignored


def sync(path: Path) -> None:
    """Make a file's bytes, or a folder's entries, durable."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def uncache(path: Path) -> None:
    """Drop a file's clean pages from the page cache."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_all(fd: int, data: bytes | memoryview, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(fd, view, offset)
        view, offset = view[written:], offset + written


def remove_tree(path: Path) -> None:
    """Delete as much of a folder as can be deleted. One that is absent is no error."""
    if os.path.lexists(path):
        shutil.rmtree(path, onerror=lambda _, __, raised: ignored(raised[1]))


def is_gone(error: OSError) -> bool:
    """Say whether the error means that the file is missing. NFS reports that as ESTALE."""
    return error.errno in (errno.ENOENT, errno.ESTALE)


def exists(path: Path) -> bool:
    """Say whether `path` exists. Its folder is listed too, as an NFS client caches a miss."""
    return path.exists() or (path.parent.is_dir() and path.name in os.listdir(path.parent))


def replace_file(
    path: Path, data: bytes, *, durable: bool = True, scratch: Path | None = None
) -> None:
    """Give `path` new contents. A reader sees all of the old or all of the new."""
    scratch = scratch or path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        scratch.write_bytes(data)
        if durable:
            sync(scratch)
        scratch.replace(path)
    except BaseException:
        scratch.unlink(missing_ok=True)
        raise
    if durable:
        sync(path.parent)


def swap_in(new: Path, path: Path) -> None:
    """Move the folder `new` to `path`. A folder that was at `path` is then at `new`."""
    here, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if not path.exists():
        new.rename(path)
    elif renameat2 is None or renameat2(here, bytes(new), here, bytes(path), exchange) != 0:
        # NFS has no exchange, so there `path` is absent for a moment.
        old = path.rename(new.with_name(f"{new.name}-old"))
        new.rename(path)
        old.rename(new)
    sync(path.parent)
