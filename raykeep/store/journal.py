"""Appends opaque records to a log, in segment files that can be dropped whole.

A position is the number of records before it. A segment is named for its first position and
starts with `RKJL`, or `RKJS` in a run on several nodes, and the format version. Each record follows
its length, the checksum of its bytes, and a checksum of those two.

A segment ends where the next begins, whatever else its file holds. Each process writes only to
segments that it began, so what a replaced one appends to its open file is never read.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import xxhash

from raykeep.store.documents import UnreadableFile
from raykeep.store.lease import Lease
from raykeep.upgrades.journal import FORMAT, head
from raykeep.util import disk

_MAGIC, _MAGIC_OF_SEVERAL_NODES = b"RKJL", b"RKJS"
_HEAD = struct.Struct("<4sI")
_FRAME = struct.Struct("<QQI")
_HOLE = bytes(4096)


def segments(folder: Path) -> list[int]:
    return disk.numbers_in(folder, ".log")


def segment_path(folder: Path, first: int) -> Path:
    return folder / f"{first:012d}.log"


def _version_word(version: int) -> int:
    """Return a version with its complement, so that a flipped bit is no later version."""
    return version | (version ^ 0xFFFF) << 16


def _frame(length: int, checksum: int) -> bytes:
    return _FRAME.pack(
        length, checksum, xxhash.xxh32_intdigest(struct.pack("<QQ", length, checksum))
    )


def _scan(path: Path, *, several_nodes: bool = False) -> Iterator[bytes]:
    """Yield a segment's records, up to a write that a kill cut short.

    If its writer's node could be lost alone, it also stops at one of which some pages never came.
    """
    with closing(_SegmentFile(path)) as file:
        stored = _HEAD.unpack(file.read(_HEAD.size).ljust(_HEAD.size, b"\0"))
        magic, word = head(*stored, several_nodes=several_nodes)
        version = word & 0xFFFF
        if magic not in (_MAGIC, _MAGIC_OF_SEVERAL_NODES) or word != _version_word(version):
            raise UnreadableFile(f"{path} is damaged: it does not start as a journal does")
        FORMAT.check(version, path)
        holes = magic == _MAGIC_OF_SEVERAL_NODES
        offset = _HEAD.size
        while len(frame := file.read(_FRAME.size)) == _FRAME.size:
            length, checksum, _ = _FRAME.unpack(frame)
            if frame != _frame(length, checksum):
                if holes and not any(frame):
                    return
                raise UnreadableFile(f"{path} is damaged at byte {offset}")
            if length > file.size - file.offset:
                return
            record = file.read(length)
            if xxhash.xxh3_64_intdigest(record) != checksum:
                if holes and file.offset == file.size and _HOLE in record:
                    return
                raise UnreadableFile(f"{path} is damaged in the record at byte {offset}")
            offset = file.offset
            yield FORMAT.upgrade(record, version, path)


class _SegmentFile:
    """Reads a file in order, and opens it anew after a transient error such as a stale handle."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None
        self.offset = self.size = 0

    @disk.retried
    def read(self, count: int) -> bytes:
        try:
            if self._file is None:
                self._file = self._path.open("rb")
                self.size = os.fstat(self._file.fileno()).st_size
                self._file.seek(self.offset)
            data = self._file.read(count)
        except OSError:
            self.close()
            raise
        self.offset += len(data)
        return data

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


def read_segment(folder: Path, first: int) -> Iterator[bytes]:
    following = min((each for each in segments(folder) if each > first), default=None)
    return islice(_scan(segment_path(folder, first)), following and following - first)


def read_records(folder: Path, start: int, stop: int) -> Iterator[tuple[int, bytes]]:
    position = start
    firsts = segments(folder)
    for first, following in zip(firsts, [*firsts[1:], stop], strict=False):
        if first <= position < min(following, stop):
            records = _scan(segment_path(folder, first))
            for record in islice(records, position - first, min(following, stop) - first):
                yield position, record
                position += 1
    if position < stop:
        raise UnreadableFile(f"record {position} is missing from the journal in {folder}")


class Journal:
    """Open for appending, by one thread of one process."""

    def __init__(
        self,
        folder: Path,
        lease: Lease,
        *,
        cut_at: int | None = None,
        may_be_new: bool = False,
        several_nodes: bool = False,
    ) -> None:
        """Opens after the last whole record, or drops all after `cut_at`.

        With `may_be_new` it need not hold the records before `cut_at`.
        """
        self.folder = folder
        self._lease = lease
        self.several_nodes = several_nodes
        self._fd = -1
        self._unsynced = False
        folder.mkdir(parents=True, exist_ok=True)
        firsts = segments(folder)
        earlier = [first for first in firsts if cut_at is None or first <= cut_at]
        if cut_at is not None and may_be_new:
            self.position: int = cut_at
        else:
            self.position = self._find_end(earlier[-1], cut_at) if earlier else 0
            self.require(cut_at or 0)
        for first in reversed(firsts[len(earlier) :]):
            lease.remove(segment_path(folder, first))
        self.start_segment()

    def require(self, marked: int) -> None:
        """Raise if it ends before a position that a mark names. That is no torn tail."""
        if self.position < marked:
            raise UnreadableFile(
                f"the journal in {self.folder} ends at record {self.position}, "
                f"but the last finished step needs {marked}"
            )

    def _find_end(self, first: int, limit: int | None) -> int:
        path = segment_path(self.folder, first)
        records = _scan(path, several_nodes=self.several_nodes)
        # Never looks past the limit, where a power cut may have left anything.
        count = sum(1 for _ in islice(records, None if limit is None else limit - first))
        disk.sync(path)
        return first + count

    def start_segment(self) -> None:
        """Send the records from here on to a new file."""
        self.sync()
        made = self._lease.scratch("segment")
        magic = _MAGIC_OF_SEVERAL_NODES if self.several_nodes else _MAGIC
        self._lease.write(made, _HEAD.pack(magic, _version_word(FORMAT.version)))
        # Opened before it has its name, which a successor may give to a file of its own.
        fd = os.open(made, os.O_WRONLY)
        try:
            self._lease.put(made, segment_path(self.folder, self.position), durable=False)
        except BaseException:
            os.close(fd)
            raise
        self.close()
        self._fd, self.segment, self.segment_bytes = fd, self.position, _HEAD.size
        disk.sync(self.folder)

    def append(self, record: bytes) -> None:
        """Append a record. It then outlives this process, and with `several_nodes` its node."""
        frame = _frame(len(record), xxhash.xxh3_64_intdigest(record))
        try:
            disk.write_all(self._fd, frame, self.segment_bytes)
            disk.write_all(self._fd, record, self.segment_bytes + len(frame))
        except OSError:
            os.ftruncate(self._fd, self.segment_bytes)
            raise
        self.segment_bytes += len(frame) + len(record)
        self.position += 1
        self._unsynced = True
        if self.several_nodes:
            self.sync()
        self._lease.check()

    def sync(self) -> None:
        if self._unsynced:
            os.fdatasync(self._fd)
            self._unsynced = False

    def read(self, start: int) -> Iterator[tuple[int, bytes]]:
        """Yield each record from position `start` to the present end, with its position."""
        return read_records(self.folder, start, self.position)

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
