"""Takes file locks that end with their process, however it ends."""

import fcntl
import os
import time
from pathlib import Path


class Lock:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        _held.add(self)

    def release(self) -> None:
        if self in _held:
            _held.remove(self)
            os.close(self._fd)


_held: set[Lock] = set()


def _release_inherited() -> None:
    # A forked child, such as a DataLoader worker, would hold the lock past its parent's death.
    for lock in list(_held):
        lock.release()


os.register_at_fork(after_in_child=_release_inherited)


def acquire(path: Path, timeout: float) -> Lock | None:
    """Take the lock. None if another process still holds it after `timeout` seconds."""
    lock = Lock(fd := os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    deadline = time.monotonic() + timeout
    try:
        while not _try(fd, fcntl.LOCK_EX):
            if time.monotonic() >= deadline:
                lock.release()
                return None
            time.sleep(0.02)
    except BaseException:
        lock.release()
        raise
    return lock


def is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return not _try(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try(fd: int, mode: int) -> bool:
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
