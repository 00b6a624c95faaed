"""Provides the fixed set of host buffers through which every saved or loaded byte passes."""

import ctypes
import mmap
import queue
import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol

from raykeep.checkpoint.errors import CheckpointError
from raykeep.util.log import ignoring

DEFAULT_BUDGET = "64MiB"
DEFAULT_SHARD_SIZE = "5GB"  # of an export
PAGE = 4096  # O_DIRECT wants addresses, offsets and lengths in multiples of this
MIB = 1 << 20
_HUGE_PAGE = 2 * MIB

_UNITS = {"": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("i", 1024))
}


def parse_size(size: int | str, what: str) -> int:
    """Return a number of bytes, from a number or from text such as `64MiB` or `1.5 GB`."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmgt]i?|)b?\s*", str(size).lower())
    if match is None:
        raise CheckpointError(f"{what} {size!r} is not a size such as '64MiB'")
    return int(float(match[1]) * _UNITS[match[2]])


def parse_budget(budget: int | str) -> int:
    size = parse_size(budget, "the budget")
    if size < MIB:
        raise CheckpointError(f"the budget {budget!r} is below the minimum of 1MiB")
    return size


def buffer_size(budget: int, count: int, *, for_a_device: bool = False) -> int:
    """Return the bytes of each of `count` buffers.

    A device's copies get the whole budget. Others get a quarter of it, or 4 MiB each if that is
    more: a local disk is no faster with more, while a network file system likes large requests.
    """
    share = budget // count
    size = share if for_a_device else min(share, max(4 * MIB, share // 4))
    return size - size % PAGE


class Buffer:
    """Page-aligned memory. Pages that are never touched cost nothing."""

    def __init__(self, size: int) -> None:
        self.size = size
        # Huge pages let the disk take a buffer in a few large requests, at several times the speed.
        slack = _HUGE_PAGE if size >= _HUGE_PAGE else 0
        self._map = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        base = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        start = -base % _HUGE_PAGE if slack else 0
        if slack:
            with ignoring(OSError):  # a kernel without them
                self._map.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
        self.view = memoryview(self._map)[start : start + size]
        self.address = base + start
        self.pinned = False
        self.cleanup = ExitStack()
        self._arrivals: list[Callable[[], None]] = []

    def expect(self, wait: Callable[[], None]) -> None:
        """Note a copy into this buffer that is still under way, and how to wait for it."""
        self._arrivals.append(wait)

    def settle(self) -> None:
        while self._arrivals:
            self._arrivals.pop()()

    def copy_of(self, source: "Source", start: int, stop: int) -> memoryview:
        """Bring a source's bytes `start:stop` to this buffer's beginning, and return them."""
        source.copy_out(start, stop, self, 0)
        self.settle()
        return self.view[: stop - start]

    def close(self) -> None:
        self.settle()
        self.cleanup.close()
        self._map.madvise(mmap.MADV_DONTNEED)


class Staging:
    """Lends out `count` buffers of `size` bytes. Taking one waits until one is free."""

    def __init__(self, count: int, size: int) -> None:
        self._all = [Buffer(size) for _ in range(count)]
        self._free: queue.LifoQueue[Buffer] = queue.LifoQueue()
        for buffer in self._all:
            self._free.put(buffer)

    def take(self) -> Buffer:
        return self._free.get()

    def give_back(self, buffer: Buffer) -> None:
        self._free.put(buffer)

    def close(self) -> None:
        for buffer in self._all:
            buffer.close()


class Source(Protocol):
    """An array to save, seen as its bytes in row-major order. It must not change during a save."""

    dtype: str
    shape: tuple[int, ...]

    def copy_out(self, start: int, stop: int, buffer: Buffer, at: int) -> None:
        """Put bytes `start:stop` at `at`. The copy may end later, if `buffer.expect` is told."""


def host_bytes(source: Source) -> memoryview | None:
    """Return a source's own memory, if that is on the host and in the form that is stored."""
    return source.host_bytes() if hasattr(source, "host_bytes") else None


class Target(Protocol):
    """Where a stored array goes. Several threads may fill disjoint ranges at once."""

    def copy_in(self, start: int, stop: int, buffer: Buffer, at: int) -> None:
        """Take bytes `start:stop` of the stored array from `at`, before returning."""


class Blob:
    """Plain bytes, as a source or, when they are writable, as a target."""

    dtype = "uint8"

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        self.data = memoryview(data)
        self.shape: tuple[int, ...] = (len(self.data),)

    def host_bytes(self) -> memoryview:
        return self.data

    def copy_out(self, start: int, stop: int, buffer: Buffer, at: int) -> None:
        buffer.view[at : at + stop - start] = self.data[start:stop]

    def copy_in(self, start: int, stop: int, buffer: Buffer, at: int) -> None:
        self.data[start:stop] = buffer.view[at : at + stop - start]
