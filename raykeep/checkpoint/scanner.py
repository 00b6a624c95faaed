"""Reads every byte of many arrays once, on a few threads, for their checksums and sketches."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy

from raykeep.checkpoint import sketch
from raykeep.checkpoint.io_pool import share_out
from raykeep.checkpoint.manifest import SEGMENT, checksum
from raykeep.checkpoint.staging import Buffer, Source, host_bytes
from raykeep.checkpoint.writer import size_of

_THREADS, _SEGMENTS_A_THREAD = 4, 8
# It gets a source's index, the number of one of its segments, that one's checksum and its bytes.
Sink = Callable[[int, int, str, memoryview], None]


class Scan(NamedTuple):
    sums: tuple[str, ...]  # as a checkpoint would have them
    sketch: Any  # None unless the elements are floats


def elements_of(source: Source) -> str:
    """Return the type of a source's elements, which one that is stored as bytes may still know."""
    return getattr(source, "elements", source.dtype)


def place_of(source: Source) -> object:
    """Return what is equal for two sources over the same memory, while both are alive."""
    place = getattr(source, "place", None)
    return id(source) if place is None else (place, size_of(source), elements_of(source))


class Scanner:
    """It remembers the last sketches by their checksums, so what has not changed is only hashed."""

    def __init__(self, budget: int, *, has_sketches: bool = True) -> None:
        self._has_sketches = has_sketches
        self._threads = max(1, min(_THREADS, len(os.sched_getaffinity(0)), budget // SEGMENT // 4))
        self._sketches: dict[tuple[str, str], Any] = {}
        self._older: dict[tuple[str, str], Any] = {}

    def forget_unused(self) -> None:
        """Drop the sketches that no scan has met since this was last called."""
        self._older, self._sketches = self._sketches, {}

    def scan(self, sources: Sequence[Source], sink: Sink | None = None) -> list[Scan]:
        counts = [-(-size_of(each) // SEGMENT) for each in sources]
        sums = [[""] * count for count in counts]
        types = [elements_of(each) if self._has_sketches else "" for each in sources]

        def visit(index: int, number: int, data: memoryview) -> None:
            found = sums[index][number] = checksum(data)
            if (key := (found, types[index])) not in self._sketches and key[1] in sketch.FLOATS:
                known = self._older.get(key)
                self._sketches[key] = sketch.of_segment(data, key[1]) if known is None else known
            if sink is not None:
                sink(index, number, found, data)

        segments = [(index, n) for index, count in enumerate(counts) for n in range(count)]
        self.read(sources, segments, visit)
        with numpy.errstate(all="ignore"):
            return [self._of_sums(each, dtype) for each, dtype in zip(sums, types, strict=True)]

    def _of_sums(self, sums: list[str], dtype: str) -> Scan:
        if not sums or dtype not in sketch.FLOATS:
            return Scan(tuple(sums), None)
        return Scan(tuple(sums), sketch.joined([self._sketches[each, dtype] for each in sums]))

    def read(
        self,
        sources: Sequence[Source],
        segments: Iterable[tuple[int, int]],
        visit: Callable[[int, int, memoryview], None],
    ) -> None:
        """Pass each of these segments, given by its source's index and its number, to `visit`."""
        own, sizes = [host_bytes(each) for each in sources], [size_of(each) for each in sources]

        def work(its_segments: Iterable[tuple[int, int]]) -> None:
            buffer = None
            try:
                with numpy.errstate(all="ignore"):
                    for index, number in its_segments:
                        start, stop = number * SEGMENT, min((number + 1) * SEGMENT, sizes[index])
                        if (memory := own[index]) is not None:
                            visit(index, number, memory[start:stop])
                            continue
                        buffer = buffer or Buffer(SEGMENT)
                        visit(index, number, buffer.copy_of(sources[index], start, stop))
            finally:
                if buffer is not None:
                    buffer.close()

        if (count := min(self._threads, sum(sizes) // (_SEGMENTS_A_THREAD * SEGMENT))) < 2:
            work(segments)
        else:
            share_out(segments, work, count, "raykeep-scan")
