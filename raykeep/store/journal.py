"""Appends opaque records to a log, in segment files that can be dropped whole.

A position is the number of records before it. A segment is named for its first position and
starts with `RKJL` and the format version. Each record follows its length, the checksum of its
bytes, and a checksum of those two.

A segment ends where the next begins, whatever else its file holds. Each process writes only to
segments that it began, so what a replaced one appends to its open file is never read.
"""

import os
import struct
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import xxhash

from raykeep import disk
from raykeep.formats import Format
from raykeep.store.documents import UnreadableFile
from raykeep.store.lease import Lease

FORMAT: Format[bytes] = Format()  # an upgrade takes one record
_MAGIC = b"RKJL"
_HEAD = struct.Struct("<4sI")
_FRAME = struct.Struct("<QQI")
_HOLE = bytes(4096)


def segments(folder: Path) -> list[int]:
    return sorted(int(path.stem) for path in folder.glob("[0-9]" * 12 + ".log"))


def segment_path(folder: Path, first: int) -> Path:
    return folder / f"{first:012d}.log"


def _frame(length: int, checksum: int) -> bytes:
    return _FRAME.pack(
        length, checksum, xxhash.xxh32_intdigest(struct.pack("<QQ", length, checksum))
    )


def _scan(path: Path, *, holes: bool = False) -> Iterator[bytes]:
    """Yield a segment's records, up to a write that a kill cut short.

    With `holes` it also stops at one of which some pages never came, as when a node dies.
    """
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        magic, version = _HEAD.unpack(file.read(_HEAD.size).ljust(_HEAD.size, b"\0"))
        if magic != _MAGIC:
            raise UnreadableFile(f"{path} is damaged: it does not start as a journal does")
        FORMAT.check(version, path)
        offset = _HEAD.size
        while len(frame := file.read(_FRAME.size)) == _FRAME.size:
            length, checksum, _ = _FRAME.unpack(frame)
            if frame != _frame(length, checksum):
                if holes and not any(frame):
                    return
                raise UnreadableFile(f"{path} is damaged at byte {offset}")
            if length > size - file.tell():
                return
            record = file.read(length)
            if xxhash.xxh3_64_intdigest(record) != checksum:
                if holes and file.tell() == size and _HOLE in record:
                    return
                raise UnreadableFile(f"{path} is damaged in the record at byte {offset}")
            offset = file.tell()
            yield FORMAT.upgrade(record, version, path)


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
        rewind_to: int | None = None,
        may_be_new: bool = False,
        several_nodes: bool = False,
    ) -> None:
        """Opens after the last whole record, or drops all after `rewind_to`.

        With `may_be_new` it need not hold the records before `rewind_to`.
        """
        self.folder = folder
        self._lease = lease
        self._several_nodes = several_nodes
        self._fd = -1
        self._unsynced = False
        folder.mkdir(parents=True, exist_ok=True)
        firsts = segments(folder)
        earlier = [first for first in firsts if rewind_to is None or first <= rewind_to]
        self.position = self._find_end(earlier[-1], rewind_to) if earlier else 0
        if rewind_to is not None and self.position != rewind_to:
            if not may_be_new:
                raise UnreadableFile(
                    f"the journal in {folder} ends at record {self.position}, "
                    f"but the last finished step needs {rewind_to}"
                )
            self.position = rewind_to
        for first in reversed(firsts[len(earlier) :]):
            lease.remove(segment_path(folder, first))
        self.start_segment()

    def _find_end(self, first: int, limit: int | None) -> int:
        path = segment_path(self.folder, first)
        records = _scan(path, holes=self._several_nodes)
        # Never looks past the limit, where a power cut may have left anything.
        count = sum(1 for _ in islice(records, None if limit is None else limit - first))
        disk.sync(path)
        return first + count

    def start_segment(self) -> None:
        """Send the records from here on to a new file."""
        self.sync()
        made = self._lease.scratch("segment")
        self._lease.write(made, _HEAD.pack(_MAGIC, FORMAT.version))
        # Opened before it has its name, which a successor may give to a file of its own.
        fd = os.open(made, os.O_WRONLY)
        try:
            self._lease.put(made, segment_path(self.folder, self.position), durable=False)
        except BaseException:
            os.close(fd)
            raise
        self.close()
        self._fd, self.segment_bytes = fd, _HEAD.size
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
        if self._several_nodes:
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
