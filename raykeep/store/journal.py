"""An append-only log of opaque records, in segment files that can be dropped whole.

A position is the number of records before it. A segment is named for its first position and
starts with `RKJL` and the format version. Each record follows its length, the checksum of its
bytes, and a checksum of those two.
"""

import os
import struct
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import xxhash

from raykeep import disk
from raykeep.store.documents import UnreadableFile, require_version

VERSION = 1
_MAGIC = b"RKJL"
_HEAD = struct.Struct("<4sI")
_FRAME = struct.Struct("<QQI")


def segments(folder: Path) -> list[int]:
    return sorted(int(path.stem) for path in folder.glob("[0-9]" * 12 + ".log"))


def segment_path(folder: Path, first: int) -> Path:
    return folder / f"{first:012d}.log"


def _frame(length: int, checksum: int) -> bytes:
    return _FRAME.pack(
        length, checksum, xxhash.xxh32_intdigest(struct.pack("<QQ", length, checksum))
    )


def _scan(path: Path) -> Iterator[tuple[bytes, int]]:
    """Each record with the offset after it. A write cut short by a kill ends the segment."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        magic, version = _HEAD.unpack(file.read(_HEAD.size).ljust(_HEAD.size, b"\0"))
        if magic != _MAGIC:
            raise UnreadableFile(f"{path} is damaged: it does not start as a journal does")
        require_version(version, VERSION, path)
        offset = _HEAD.size
        while len(frame := file.read(_FRAME.size)) == _FRAME.size:
            length, checksum, _ = _FRAME.unpack(frame)
            if frame != _frame(length, checksum):
                raise UnreadableFile(f"{path} is damaged at byte {offset}")
            if length > size - file.tell():
                return
            record = file.read(length)
            if xxhash.xxh3_64_intdigest(record) != checksum:
                raise UnreadableFile(f"{path} is damaged in the record at byte {offset}")
            offset = file.tell()
            yield record, offset


def read_segment(folder: Path, first: int) -> Iterator[bytes]:
    return (record for record, _ in _scan(segment_path(folder, first)))


def read_records(folder: Path, start: int, stop: int) -> Iterator[tuple[int, bytes]]:
    position = start
    firsts = segments(folder)
    for first, following in zip(firsts, [*firsts[1:], stop], strict=False):
        if first <= position < min(following, stop):
            records = islice(
                read_segment(folder, first), position - first, min(following, stop) - first
            )
            for record in records:
                yield position, record
                position += 1
    if position < stop:
        raise UnreadableFile(f"record {position} is missing from the journal in {folder}")


class Journal:
    """Open for appending, by one thread of one process."""

    def __init__(self, folder: Path, *, rewind_to: int | None = None) -> None:
        """Opens at the end of the last whole record, or drops all after `rewind_to`."""
        self.folder = folder
        self._fd = -1
        self._unsynced = False
        folder.mkdir(parents=True, exist_ok=True)
        firsts = segments(folder)
        earlier = [first for first in firsts if rewind_to is None or first <= rewind_to]
        self.position, end = self._find_end(earlier[-1], rewind_to) if earlier else (0, 0)
        if rewind_to is not None and self.position != rewind_to:
            raise UnreadableFile(
                f"the journal in {folder} ends at record {self.position}, "
                f"but the last finished step needs {rewind_to}"
            )
        for first in reversed(firsts[len(earlier) :]):
            segment_path(folder, first).unlink()
        if earlier:
            self._open(earlier[-1], end)
        else:
            self.start_segment()

    def _find_end(self, first: int, limit: int | None) -> tuple[int, int]:
        position, end = first, _HEAD.size
        # Never looks past the limit, where a power cut may have left anything.
        records = _scan(segment_path(self.folder, first))
        while position != limit and (found := next(records, None)):
            position, end = position + 1, found[1]
        return position, end

    def _open(self, first: int, end: int) -> None:
        fd = os.open(segment_path(self.folder, first), os.O_WRONLY)
        self.close()
        self._fd = fd
        os.ftruncate(fd, end)
        self._unsynced = True
        self.segment_bytes = end

    def start_segment(self) -> None:
        """Records from here on go to a new file."""
        self.sync()
        disk.replace_file(segment_path(self.folder, self.position), _HEAD.pack(_MAGIC, VERSION))
        self._open(self.position, _HEAD.size)

    def append(self, record: bytes) -> None:
        """On return the record outlives this process. It outlives the node after `sync`."""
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

    def sync(self) -> None:
        if self._unsynced:
            os.fdatasync(self._fd)
            self._unsynced = False

    def read(self, start: int) -> Iterator[tuple[int, bytes]]:
        """Each record from position `start` to the present end, with its position."""
        return read_records(self.folder, start, self.position)

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
