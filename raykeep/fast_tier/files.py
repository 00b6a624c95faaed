"""Holds one actor's unnamed file, in memory or on a disk, and frees it at once when told to."""

import os
import tempfile
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raykeep.util.log import ignored, ignoring


class File:
    """It has no name, so the kernel frees it with its last process, however that has ended."""

    def __init__(self, directory: Path | None, size: int, expected: int) -> None:
        self.directory = directory  # None in memory
        self.id = uuid.uuid4().hex
        self.index: list[dict[str, Any]] = []
        self.size, self._expected = 0, expected
        self.is_gone = False
        self._lock = threading.Lock()
        if directory is None:
            self._fd = os.memfd_create("raykeep-fast-tier")
        else:
            with tempfile.TemporaryFile(prefix="raykeep-fast-tier-", dir=directory) as file:
                self._fd = os.dup(file.fileno())
        try:
            self.grow(size)
        except OSError:
            self.free()
            raise

    @contextmanager
    def _open(self) -> Iterator[int]:
        if not self.is_gone:  # or else this would wait until it is freed
            with self._lock:
                if not self.is_gone:
                    yield self._fd
                    return
        raise FileNotFoundError("the file was given up")

    def grow(self, size: int) -> None:
        with self._open() as fd:
            os.ftruncate(fd, size)
        self.size = size

    def duplicate(self) -> int:
        with self._open() as fd:
            return os.dup(fd)

    def taken(self) -> int:
        """Return the bytes that it takes up now."""
        with ignoring(FileNotFoundError), self._open() as fd:
            return os.fstat(fd).st_blocks * 512
        return 0

    def promised(self) -> int:
        """Return the bytes that it will probably take up."""
        return max(self.size, self._expected)

    def free(self) -> None:
        """Truncate it, which frees its pages even while an actor has it open."""
        self.is_gone = True
        with self._lock:
            fd, self._fd = self._fd, -1
        if fd >= 0:
            with ignoring(OSError):
                os.ftruncate(fd, 0)
            os.close(fd)


def give_up(files: Iterable[File]) -> None:
    """Free each file on a thread of its own, since one core frees only a few GB a second."""
    for file in files:
        file.is_gone = True
        try:
            threading.Thread(target=file.free, name="raykeep: freeing", daemon=False).start()
        except RuntimeError as error:  # no thread to be had
            ignored(error)
            file.free()
