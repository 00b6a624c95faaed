"""Writes and reads one shard file without filling the page cache."""

import ctypes
import errno
import os
from pathlib import Path

from raykeep.checkpoint.errors import Damaged
from raykeep.checkpoint.staging import PAGE, Buffer
from raykeep.util import disk

_libc = ctypes.CDLL(None, use_errno=True)
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


def round_up(size: int) -> int:
    return -(-size // PAGE) * PAGE


def _open(path: Path, flags: int, direct: bool) -> tuple[int, bool]:
    if direct:
        try:
            return os.open(path, flags | os.O_DIRECT, 0o666), True
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
    return os.open(path, flags, 0o666), False


def takes_direct_io(folder: Path) -> bool:
    """Say whether the file system takes O_DIRECT writes. Some object only at the first one."""
    probe = folder / f".probe-{os.urandom(4).hex()}"
    fd, direct = _open(probe, os.O_WRONLY | os.O_CREAT, True)
    try:
        if direct:
            os.pwrite(fd, Buffer(PAGE).view, PAGE)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        direct = False
    finally:
        os.close(fd)
        probe.unlink()
    return direct


class OutputFile:
    """A shard file, to which threads may write disjoint, page-aligned ranges at once."""

    def __init__(self, path: Path, size: int, *, direct: bool, durable: bool) -> None:
        self._size = size
        self._durable = durable
        self._fd, self._direct = _open(path, os.O_WRONLY | os.O_CREAT, direct)
        if self._direct:
            # Direct writes that extend a file take turns. A failure here is no error: a full
            # disk shows in the writes. posix_fallocate would fall back on writing every block.
            _libc.fallocate(self._fd, 0, 0, round_up(size))

    def write(self, buffer: Buffer, length: int, offset: int) -> None:
        disk.write_all(
            self._fd, buffer.view[: round_up(length) if self._direct else length], offset
        )
        if self._durable and not self._direct:
            os.fdatasync(self._fd)
            os.posix_fadvise(self._fd, offset, length, os.POSIX_FADV_DONTNEED)

    def write_whole(self, parts: list[memoryview]) -> None:
        """Write all of a file that is left to the page cache, and finish it."""
        offset = 0
        for part in parts:
            disk.write_all(self._fd, part, offset)
            offset += len(part)
        self.finish()

    def finish(self) -> None:
        os.ftruncate(self._fd, self._size)
        self.close()

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


@disk.retried
def read_range(path: Path, start: int, stop: int, buffer: Buffer, *, direct: bool) -> int:
    """Read bytes `start:stop` into `buffer`, which has two pages to spare. Returns their offset."""
    first = start - start % PAGE
    view = buffer.view[: round_up(stop) - first]
    fd, direct = _open(path, os.O_RDONLY, direct)
    try:
        done = 0
        while first + done < stop:
            count = os.preadv(fd, [view[done:]], first + done)
            if count == 0:
                raise Damaged(f"{path} is damaged: the file ends early")
            done += count
    except OSError as error:
        if not (direct and error.errno == errno.EINVAL):
            raise
        return read_range(path, start, stop, buffer, direct=False)
    finally:
        os.close(fd)
    return start - first
