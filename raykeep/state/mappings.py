"""Finds the files that this process has mapped, and cuts a mapping off from its file for a while.

It goes by address, so it does not matter whether NumPy, torch or `mmap` made the mapping.
"""

import ctypes
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from raykeep.state.attributes import is_stageable
from raykeep.state.gc_pause import GcPaused
from raykeep.state.overlaps import Span

_LINE = re.compile(r"^(\w+)-(\w+) .(.).(.) (\w+) \S+ \d+ +(/.*)$", re.MULTILINE)
# Shared memory, which has a path and is nobody's file.
_NO_FILE = re.compile(r"/dev/(shm/(torch|psm)_|(?!shm/))")
_FIXED, _NO_RESERVE = 0x10, 0x4000

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]


class Mapping(NamedTuple):
    """The addresses `start:stop`, which show a file from `offset` on."""

    start: int
    stop: int
    path: str
    offset: int
    is_writable: bool
    is_shared: bool

    def part(self, start: int, stop: int) -> "Mapping":
        return self._replace(start=start, stop=stop, offset=self.offset + start - self.start)


def _parse(text: str) -> Iterator[Mapping]:
    for start, stop, write, sharing, offset, name in _LINE.findall(text):
        path = name.removesuffix(" (deleted)")  # which counts if another file has taken its place
        if not _NO_FILE.match(path) and (path == name or os.path.isfile(path)):
            place = int(start, 16), int(stop, 16), path, int(offset, 16)
            yield Mapping(*place, write == "w", sharing == "s")


def _read(name: str) -> str:
    return os.fsdecode(Path("/proc/self", name).read_bytes())


class Mappings:
    """The shared mappings of files, as they are when the first is looked for."""

    @cached_property
    def _shared(self) -> list[Mapping]:
        return [each for each in _parse(_read("maps")) if each.is_shared]

    def paths(self) -> set[str]:
        return {each.path for each in self._shared}

    def of(self, value: Any) -> Mapping | None:
        """Return where an array, or a tensor's storage, lies in a file. None if it does not."""
        if isinstance(value, numpy.ndarray) and value.base is not None and value.size:
            span = Span.of_array(value)
        elif is_stageable(value) and value.is_cpu and not value.untyped_storage().resizable():
            storage = value.untyped_storage()
            span = Span(storage.data_ptr(), storage.nbytes(), value)
        else:
            return None
        found = (each for each in self._shared if each.start <= span.start < each.stop)
        return next((each.part(span.start, span.stop) for each in found), None)

    def is_read_only(self, value: Any, *, larger_than: int) -> bool:
        """Say whether it lies in a read-only file, which is not kept and may be a data set."""
        found = self.of(value) if value.nbytes > larger_than else None
        return found is not None and not found.is_writable


class PrivateCopy:
    """Makes this process's writable mappings of a file copy-on-write, until `close`.

    Their addresses stay, so every array and tensor over them works as before. The garbage collector
    is paused while they are listed and used, or it might free one in between.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        with GcPaused():
            self._taken = [each for each in self._mappings() if each.is_shared]
            for each in self._taken:
                self._map_again(each, mmap.MAP_PRIVATE | _NO_RESERVE)

    @contextmanager
    def windows(self) -> Iterator[list[tuple[int, Any]]]:
        """Yield the bytes of each mapping that is still there, after its offset in the file."""
        with GcPaused():
            yield [(e.offset, numpy.frombuffer(_memory(e), numpy.uint8)) for e in self._left()]

    def is_written(self) -> bool:
        left = self._left()
        for entry in re.split(r"\n(?=\w+-\w+ )", _read("smaps")):
            is_copied = self._path in entry and not re.search(r"\nAnonymous: +0 kB", entry)
            if is_copied and any(a.start <= b.start < a.stop for a in _parse(entry) for b in left):
                return True
        return False

    def close(self) -> None:
        """Drop what was written meanwhile, and show the file again."""
        with GcPaused():
            for each in self._left():
                self._map_again(each, mmap.MAP_SHARED)

    def _mappings(self) -> list[Mapping]:
        return [e for e in _parse(_read("maps")) if e.path == self._path and e.is_writable]

    def _left(self) -> list[Mapping]:
        private = [each for each in self._mappings() if not each.is_shared]
        return [
            now.part(max(now.start, then.start), min(now.stop, then.stop))
            for now in private
            for then in self._taken
            if now.start < then.stop and then.start < now.stop
        ]

    def _map_again(self, mapping: Mapping, flags: int) -> None:
        size, protection = mapping.stop - mapping.start, mmap.PROT_READ | mmap.PROT_WRITE
        fd = os.open(self._path, os.O_RDWR)
        try:
            if _libc.mmap(mapping.start, size, protection, flags | _FIXED, fd, mapping.offset) < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), self._path)
        finally:
            os.close(fd)


def _memory(mapping: Mapping) -> Any:
    return (ctypes.c_char * (mapping.stop - mapping.start)).from_address(mapping.start)
