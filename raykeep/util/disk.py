"""Writes, replaces and removes files so that a kill or a power cut leaves nothing half done."""

import ctypes
import errno
import os
import re
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

from raykeep.errors import RaykeepError
from raykeep.util import retries
from raykeep.util.log import ignored

P = ParamSpec("P")
T = TypeVar("T")
_PAUSES = 0.01, 0.05, 0.25, 1.0, 2.0


def local_path(given: str | os.PathLike[str]) -> Path:
    """Return the path that a user has given. A URI is refused, as it would make a folder `s3:`."""
    # One slash is enough, since `Path` has dropped the second.
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text := os.fspath(given)):
        raise RaykeepError(
            f"{text} is a URI, and raykeep needs the path of a folder on a local or shared disk"
        )
    return Path(text).expanduser()


def is_transient(error: BaseException) -> bool:
    """Say whether a network file system may give this error for a file that is sound."""
    return isinstance(error, OSError) and error.errno in (errno.ESTALE, errno.EIO)


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def retried(function: Callable[P, T]) -> Callable[P, T]:
    """Call `function` again after a transient error, for about 3 s.

    Not for a bare `fsync`, which reports a lost write only once.
    """
    return retries.retried(function, _PAUSES, is_transient)


@retried
def read_bytes(path: Path, start: int = 0, count: int = -1) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(count)


@retried
def numbers_in(folder: Path, suffix: str = "") -> list[int]:
    """Return in order the 12-digit numbers that name a folder's entries.

    A glob would not do, as it may take a folder that cannot be listed for an empty one.
    """
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    return sorted(int(n[:12]) for n in names if re.fullmatch(r"\d{12}" + re.escape(suffix), n))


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


@retried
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


@retried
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
