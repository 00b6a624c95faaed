"""Lays out copies of an actor's state in its one file of the fast tier, and reads them back.

A new copy is written only where no copy that is still needed lies, so a death in the middle costs
nothing. It shares the blocks that have not changed with the one before. In the usual case two
regions therefore take turns, on pages that have been touched before, and frozen weights lie once.
"""

import bisect
import os
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from raykeep.checkpoint import dtypes
from raykeep.checkpoint.errors import Damaged
from raykeep.checkpoint.manifest import SEGMENT, Array, Chunk, Manifest, Shard, decode_manifest
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.scanner import Scan, Scanner
from raykeep.checkpoint.shard_file import OutputFile
from raykeep.checkpoint.staging import PAGE, Buffer, Source
from raykeep.checkpoint.writer import size_of
from raykeep.errors import RaykeepError
from raykeep.fast_tier.client import Held, Space
from raykeep.util import disk
from raykeep.util.log import ignoring

_PLACE, _FILE = Path("fast-tier"), "copy"  # for messages
MID_STEP = "mid_step"  # in a copy's layout, whether it is of the moment after a call
_LEAST_GROWTH = 1 << 20


class NoRoom(RaykeepError):
    """The node has no room for the copy, or has just taken it back."""


@dataclass(frozen=True, eq=False)
class Copy:
    position: int  # in the journal
    token: str  # which the record before that position has too
    file: str  # the id of the file that holds it
    manifest: Manifest
    at: tuple[int, int]  # where the manifest lies, and its size

    def extents(self) -> list[tuple[int, int]]:
        arrays = self.manifest.arrays.values()
        return [self.at, *((e.chunks[0].start, dtypes.nbytes(e.dtype, e.shape)) for e in arrays)]

    def entry(self) -> dict[str, Any]:
        return {"position": self.position, "token": self.token, "at": self.at}


def _path_of(held: Held) -> Path:
    return Path(f"/proc/self/fd/{held.fd}")


def stored_copies(held: Held) -> list[Copy]:
    """Return the copies in a file whose manifests are sound."""
    found = []
    for each in held.index:
        with ignoring(Damaged, OSError):
            start, size = each["at"]
            manifest = decode_manifest(os.pread(held.fd, size, start), _PLACE)
            found.append(Copy(each["position"], each["token"], held.id, manifest, (start, size)))
    return found


def as_one_ranks(manifest: Manifest) -> Manifest:
    """Give the arrays that are shards their place in the whole, as the layout has it."""
    arrays = dict(manifest.arrays)
    for key, (shape, origin, _) in manifest.layout["placed"].items():
        chunk = replace(arrays[key].chunks[0], origin=tuple(origin))
        arrays[key] = Array(arrays[key].dtype, tuple(shape), (chunk,))
    return replace(manifest, arrays=arrays)


class OpenCopy(Checkpoint):
    """A copy as a checkpoint, of which this rank's shards are all there is."""

    def __init__(self, copy: Copy, held: Held) -> None:
        self.folder, self.manifest, self._tables = _PLACE, as_one_ranks(copy.manifest), {}
        self._held = held

    def path_of(self, file: str) -> Path:
        return _path_of(self._held)


class CopySource:
    """One array of a copy, to be written elsewhere. The writer must compare it with `sums`."""

    def __init__(self, array: Array, held: Held) -> None:
        self.dtype, self.shape, self.sums = array.dtype, array.shape, array.chunks[0].sums
        self._start, self._held = array.chunks[0].start, held

    def copy_out(self, start: int, stop: int, buffer: Buffer, at: int) -> None:
        fd, first, view = self._held.fd, self._start + start, buffer.view[at : at + stop - start]
        if os.preadv(fd, [view], first) != len(view):
            raise NoRoom("the fast tier was given up while a checkpoint was written from it")
        if not self._held.in_memory:
            os.posix_fadvise(fd, first, len(view), os.POSIX_FADV_DONTNEED)


class Draft(ExitStack):
    """A copy in the making. It leaves the `kept` ones whole, and shares blocks with the last."""

    def __init__(
        self,
        space: Space,
        kept: Collection[Copy],
        scanner: Scanner,
        size: int,
        on_progress: Callable[[], None],
    ) -> None:
        super().__init__()
        self._on_progress = on_progress
        self._space, self._scanner, self._expected = space, scanner, 2 * size
        self._lock, self._local = threading.Lock(), threading.local()
        with ExitStack() as stack:
            self._held = held = stack.enter_context(self._reserve(PAGE))
            self.kept = [each for each in kept if each.file == held.id]
            self._record(self.kept)
            self._size, self._unit, self._file = held.size, 64 if held.in_memory else PAGE, None
            if not held.in_memory:  # past the page cache, which would be memory again
                self._file = OutputFile(_path_of(held), 0, direct=True, durable=True)
                stack.callback(self._file.close)
            self.enter_context(stack.pop_all())
        self._gaps: list[tuple[int, int]] = []  # each one's size and start, in that order
        self._end = 0
        for start, length in sorted({each for copy in self.kept for each in copy.extents()}):
            if start > self._end:
                bisect.insort(self._gaps, (start - self._end, self._end))
            self._end = max(self._end, start + self._rounded(length))
        self._arrays: dict[str, Array] = {}
        self._touched = os.fstat(held.fd).st_blocks

    @property
    def in_memory(self) -> bool:
        return self._held.in_memory

    def new_bytes(self) -> int:
        """Return how much the file has grown. The first touch of a page costs ten times a copy."""
        return 512 * (os.fstat(self._held.fd).st_blocks - self._touched)

    def add(self, sources: Mapping[str, Source]) -> list[Scan]:
        """Hash these, and write those that the last copy lacks, in one pass where it can."""
        keys, values = list(sources), list(sources.values())
        last = self.kept[-1].manifest.arrays if self.kept else {}
        earlier = [_chunk_like(last.get(key), source) for key, source in sources.items()]
        starts: dict[int, int] = {}
        passed: list[tuple[int, int]] = []

        def write(index: int, number: int, data: memoryview) -> None:
            with self._lock:
                if index not in starts:
                    starts[index] = self._allocate(size_of(values[index]))
            self._write(data, starts[index] + number * SEGMENT)

        def write_if_new(index: int, number: int, checksum: str, data: memoryview) -> None:
            self._on_progress()
            if (old := earlier[index]) is not None and old.sums[number] == checksum:
                passed.append((index, number))
            else:
                write(index, number, data)

        scans = self._scanner.scan(values, write_if_new)
        if rest := [each for each in passed if each[0] in starts]:
            self._scanner.read(values, rest, write)
        for index, (key, source, scan) in enumerate(zip(keys, values, scans, strict=True)):
            start = starts.get(index, old.start if (old := earlier[index]) else 0)
            chunk = Chunk((0,) * len(source.shape), source.shape, _FILE, start, scan.sums)
            self._arrays[key] = Array(source.dtype, source.shape, (chunk,))
        return scans

    def commit(self, position: int, token: str, layout: dict[str, Any]) -> Copy:
        shards = {_FILE: Shard(self._end, 0, "")}
        manifest = Manifest(shards, self._arrays, not self.in_memory, layout)
        start = self._allocate(len(data := memoryview(manifest.encode())))
        for at in range(0, len(data), SEGMENT):
            self._write(data[at : at + SEGMENT], start + at)
        copy = Copy(position, token, self._held.id, manifest, (start, len(data)))
        self._record([*self.kept, copy])
        return copy

    def _record(self, copies: list[Copy]) -> None:
        if not self._space.record(self._held.id, [each.entry() for each in copies]):
            raise NoRoom("the fast tier was given up during a copy")

    def _reserve(self, size: int) -> Held:
        if (held := self._space.reserve(size, max(size, self._expected))) is None:
            raise NoRoom("this node has no room for a copy")
        return held

    def _rounded(self, size: int) -> int:
        return -(-size // self._unit) * self._unit

    def _allocate(self, size: int) -> int:
        """Take the smallest gap that fits, which is usually the place of the same block before."""
        size = self._rounded(size)
        if (found := bisect.bisect_left(self._gaps, (size, 0))) < len(self._gaps):
            length, start = self._gaps.pop(found)
            if length > size:
                bisect.insort(self._gaps, (length - size, start + size))
            return start
        start, self._end = self._end, self._end + size
        if self._end > self._size:
            with self._reserve(self._end + max(self._end // 16, _LEAST_GROWTH)) as grown:
                if grown.id != self._held.id:
                    raise NoRoom("the fast tier was moved during a copy")
                self._size = grown.size
        return start

    def _write(self, data: memoryview, at: int) -> None:
        size, fd = self._size, self._held.fd
        if self._file is None:
            disk.write_all(fd, data, at)
        else:
            if not hasattr(self._local, "buffer"):
                self._local.buffer = Buffer(SEGMENT)
                self.callback(self._local.buffer.close)
            self._local.buffer.view[: len(data)] = data
            self._file.write(self._local.buffer, len(data), at)
        if os.fstat(fd).st_size < size:
            os.ftruncate(fd, 0)  # as this write has made it longer again
            raise NoRoom("the fast tier was given up during a copy")


def _chunk_like(array: Array | None, source: Source) -> Chunk | None:
    is_alike = array is not None and (array.dtype, array.shape) == (source.dtype, source.shape)
    return array.chunks[0] if array is not None and is_alike else None
