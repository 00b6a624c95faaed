"""Stores the large arguments and results of a journal's records, each in a file beside it.

A file is named for its record's segment and for its own checksum. Journals that get the same bytes,
as a group's ranks do, or an actor and the one whose result it is given, share it by hard links.
They find each other's files in a pool, which is only a cache.
"""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

import xxhash

from raykeep.store.documents import UnreadableFile
from raykeep.store.journal import segments
from raykeep.store.lease import Lease
from raykeep.util import lock
from raykeep.util.log import ignoring

_TIMEOUT = 30.0  # for another process that is writing the same bytes


def folder_of(journal: Path) -> Path:
    return journal / "payloads"


def file_name(segment: int, digest: str) -> str:
    return f"{segment:012d}-{digest}"


def digest_of(path: Path) -> str:
    return path.name.partition("-")[2]


def store(
    path: Path, pool: Path, lease: Lease, contents: Callable[[], Iterable[bytes | memoryview]]
) -> None:
    """Make the file, in place of any that a power cut has left. It does not wait for the disk."""
    pooled, made, turn = pool / digest_of(path), lease.scratch("payload"), None
    try:
        with ignoring(OSError):
            pool.mkdir(exist_ok=True)
            turn = lock.acquire(pooled.with_suffix(".lock"), _TIMEOUT)
            os.link(pooled, made)
        if not made.exists():
            with made.open("wb") as file:
                file.writelines(contents())
            with ignoring(OSError):  # the file system has no hard links
                os.link(made, pooled)
        path.parent.mkdir(exist_ok=True)
        lease.put(made, path, durable=False)
    except OSError:
        lease.check()
        raise
    finally:
        made.unlink(missing_ok=True)  # a rename over another link to the same file leaves it
        if turn is not None:
            turn.release()


def check(path: Path) -> None:
    hashed = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while part := file.read(1 << 20):
            hashed.update(part)
    if hashed.hexdigest() != digest_of(path):
        raise UnreadableFile(f"{path} is damaged: its checksum does not match")


def prune(journal: Path, pool: Path, lease: Lease) -> None:
    """Remove the files of segments that are gone, and those that only the pool still has."""
    stored = list(folder_of(journal).glob("*-*"))  # first, as a new one's segment comes before it
    kept = {file_name(first, "") for first in segments(journal)}
    for path in (each for each in stored if each.name.removesuffix(digest_of(each)) not in kept):
        lease.remove(path)
    for path in pool.glob("*.lock"):
        with ignoring(OSError):
            if not (pooled := path.with_suffix("")).exists() or pooled.stat().st_nlink == 1:
                pooled.unlink(missing_ok=True)
                path.unlink()
