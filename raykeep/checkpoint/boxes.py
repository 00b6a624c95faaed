"""Converts a run of an array's elements to the boxes that make it up, and back."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Box(NamedTuple):
    origin: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def index_within(self, origin: Sequence[int]) -> tuple[slice, ...]:
        """Return the index of this box in an array whose first element is at `origin`."""
        return tuple(
            slice(first - base, first - base + size)
            for first, size, base in zip(self.origin, self.shape, origin, strict=True)
        )

    def overlap(self, other: "Box") -> "Box | None":
        first = tuple(map(max, self.origin, other.origin))
        shape = tuple(
            min(a + m, b + n) - start
            for a, m, b, n, start in zip(*self, *other, first, strict=True)
        )
        return Box(first, shape) if all(size > 0 for size in shape) else None

    def run_within(self, shape: Sequence[int]) -> tuple[int, int]:
        """Return the shortest run of an array's elements, in row-major order, over this box."""
        first = last = 0
        for start, size, extent in zip(self.origin, self.shape, shape, strict=True):
            first, last = first * extent + start, last * extent + start + size - 1
        return (first, last + 1) if self.numel else (0, 0)


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """Yield boxes whose elements, one box after another, are elements `start:stop` of an array."""
    if not shape:
        yield Box((), ())
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, into = divmod(start, row)
        if into == 0 and stop - start >= row:
            rows = (stop - start) // row
            yield Box((index,) + (0,) * (len(shape) - 1), (rows, *shape[1:]))
            start += rows * row
        else:
            until = min(row, into + stop - start)
            for box in boxes(shape[1:], into, until):
                yield Box((index, *box.origin), (1, *box.shape))
            start += until - into
