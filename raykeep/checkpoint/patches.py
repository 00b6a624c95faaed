"""Encodes the elements that changed in a segment of an array, and applies such patches.

A patch file has a record for each segment that changed, and then a table with the start, size and
checksum of each segment's record. A record is the 16-bit gaps between the changed positions, and
then the new values. As those are not differences, a patch may be applied twice, or to wrong bytes:
the segment's checksum says whether the result is right.
"""

import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy
import xxhash

from raykeep.checkpoint import dtypes
from raykeep.checkpoint.errors import Damaged
from raykeep.checkpoint.manifest import Patch, checksum
from raykeep.util import disk

Words = numpy.ndarray[Any, Any]
_ENTRY = struct.Struct("<QIQ")
_GAP = numpy.dtype("<u2")
_LONGEST_GAP = 0xFFFF
_BYTES_AT_ONCE = 1 << 18  # of records


def words_of(data: memoryview, dtype: str) -> Words:
    """View an array's bytes as integers, so that a NaN equals itself and -0 differs from 0."""
    return numpy.frombuffer(data, f"<u{min(dtypes.itemsize(dtype), 8)}")


def encode(old: Words, new: Words) -> bytes:
    """Return a segment's record. It lists both ends, and enough others that each gap fits."""
    positions = _differences(old, new)
    gaps = numpy.zeros(len(positions), _GAP)
    gaps[1:] = positions[1:] - positions[:-1]
    return gaps.tobytes() + new[positions].tobytes()


def least_size(old: Words, new: Words) -> int:
    """Return the bytes that the changes take in a segment's record, without making it."""
    return int(numpy.count_nonzero(old != new)) * (_GAP.itemsize + old.itemsize)


def _differences(old: Words, new: Words) -> Words:
    """Compare eight bytes at a time, and then the words of only those that differ."""
    width = 8 // old.itemsize if old.nbytes % 8 == 0 else 1
    wide = f"<u{width * old.itemsize}"
    differs, stride = old.view(wide) != new.view(wide), _LONGEST_GAP // width
    differs[::stride] = differs[-1] = True
    found = numpy.flatnonzero(differs)
    within = old.view(wide)[found].view(old.dtype) != new.view(wide)[found].view(old.dtype)
    within[width * numpy.searchsorted(found, range(0, len(differs), stride))] = within[-1] = True
    inner = numpy.flatnonzero(within)
    return numpy.asarray(found[inner // width] * width + inner % width)


def decode(records: Sequence[bytes], length: int, word: Any) -> tuple[Words, Words]:
    """Return the positions and values in some records of a segment of `length` words, in order."""
    counts = [len(each) // (_GAP.itemsize + word.itemsize) for each in records]
    cut = [(memoryview(each), n * _GAP.itemsize) for each, n in zip(records, counts, strict=True)]
    steps = numpy.frombuffer(b"".join([each[:at] for each, at in cut]), _GAP).astype(numpy.intp)
    if len(records) > 1:  # from the end of one record's segment to the start of the next's
        steps[numpy.cumsum(counts[:-1])] = 1 - length
    values = numpy.frombuffer(b"".join([each[at:] for each, at in cut]), word)
    return numpy.cumsum(steps, out=steps), values


class PatchWriter:
    """Any thread may add the record of any segment."""

    def __init__(self, file: BinaryIO, segments: int) -> None:
        self._file = file
        self._table = bytearray(segments * _ENTRY.size)
        self._size = 0
        self._lock = threading.Lock()

    def add(self, segment: int, record: bytes) -> None:
        details = len(record), xxhash.xxh3_64_intdigest(record)
        with self._lock:
            _ENTRY.pack_into(self._table, segment * _ENTRY.size, self._size, *details)
            self._size += self._file.write(record)

    def finish(self, name: str) -> Patch:
        size = self._size + self._file.write(self._table)
        return Patch(name, size, len(self._table), checksum(memoryview(self._table)))


def read_table(folder: Path, patch: Patch) -> bytes:
    path = folder / patch.file
    table = disk.read_bytes(path, patch.size - patch.table_size)
    if checksum(table) != patch.table_sum:
        raise Damaged(f"{path} is damaged: the checksum of its table does not match")
    return table


class Chain:
    """Reads the patches of one checkpoint, oldest first, with their tables. For one thread."""

    def __init__(self, tables: Sequence[tuple[Path, bytes]]) -> None:
        self.tables = tables
        self._files: list[BinaryIO | None] = [None] * len(tables)
        self._opened = ExitStack()

    def close(self) -> None:
        self._opened.close()
        self._files = [None] * len(self.tables)

    def apply(self, segment: int, words: Words, *, last_only: bool = False) -> None:
        for positions, values in self.changes(segment, len(words), words.dtype, last_only):
            words[positions] = values  # of a position that is repeated, the last value stays

    def changes(
        self, segment: int, length: int, word: Any, last_only: bool
    ) -> Iterator[tuple[Words, Words]]:
        records, size, count = [], 0, len(self.tables)
        for n in range(count - 1 if last_only else 0, count):
            if record := self._record(n, segment):
                records.append(record)
                size += len(record)
            if records and (size >= _BYTES_AT_ONCE or n == count - 1):
                yield decode(records, length, word)
                records, size = [], 0

    def _record(self, n: int, segment: int) -> bytes:
        path, table = self.tables[n]
        start, size, wanted = _ENTRY.unpack_from(table, segment * _ENTRY.size)
        if not size:
            return b""
        try:
            if (file := self._files[n]) is None:
                file = self._files[n] = self._opened.enter_context(path.open("rb", 1 << 14))
            file.seek(start)
            record = file.read(size)
        except OSError as error:
            if not disk.is_transient(error):
                raise
            self.close()
            record = disk.read_bytes(path, start, size)
        if xxhash.xxh3_64_intdigest(record) != wanted:
            raise Damaged(f"{path} is damaged in bytes {start} to {start + size}")
        return record
