"""Notices when a stream that a new process makes again does not begin as it did at first.

Ray passes on only the items that the caller lacks, which would then continue another beginning.
"""

import os
import struct
from pathlib import Path

import xxhash

from raykeep.log import ignoring

_NOTE = struct.Struct("QQ")  # how many items have been yielded, and their hash


class StreamCheck:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._earlier, self._earlier_hash = _NOTE.unpack(
            os.pread(self._fd, _NOTE.size, 0).ljust(_NOTE.size, b"\0")
        )
        self._count, self._hash = 0, xxhash.xxh3_64()
        self._has_differed = False

    def add(self, item: bytes) -> None:
        self._count += 1
        self._hash.update(item)
        if self._count == self._earlier:
            self._has_differed = self._hash.intdigest() != self._earlier_hash
        elif self._count > self._earlier:
            with ignoring(OSError):
                os.pwrite(self._fd, _NOTE.pack(self._count, self._hash.intdigest()), 0)

    def close(self) -> int:
        """Return how many items of an earlier process were not repeated, or 0."""
        os.close(self._fd)
        self._path.unlink(missing_ok=True)
        return int(self._earlier) if self._has_differed or self._count < self._earlier else 0
