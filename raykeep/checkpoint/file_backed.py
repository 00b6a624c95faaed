"""Holds host tensors in files without names, which take no memory and which no kill can leak."""

import ctypes
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from raykeep.checkpoint.staging import Buffer, Source
from raykeep.checkpoint.tensors import TensorSource, dtype_name
from raykeep.checkpoint.writer import size_of
from raykeep.util import disk, memory

_MADV_PAGEOUT, _MAP_FIXED = 21, 0x10
_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.mmap.restype = ctypes.c_void_p
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class UncachedFile:
    """Appends to an open file, and leaves at most about `piece` bytes in the page cache."""

    def __init__(self, descriptor: int, piece: int, *, syncs: bool = True) -> None:
        self._descriptor, self._piece, self._syncs = descriptor, piece, syncs
        self._written = self._flushed = 0

    def write(self, data: memoryview) -> None:
        disk.write_all(self._descriptor, data, self._written)
        self._written += len(data)
        if self._written - self._flushed >= self._piece:
            self.flush()

    def write_sources(self, sources: Iterable[Source]) -> None:
        with closing(Buffer(self._piece)) as buffer:
            for source in sources:
                for start in range(0, size := size_of(source), self._piece):
                    self.write(buffer.copy_of(source, start, min(start + self._piece, size)))
        self.flush()

    def flush(self) -> None:
        if self._written > self._flushed:
            if self._syncs:
                os.fdatasync(self._descriptor)
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            self._flushed = self._written


class FileBacked:
    """Makes ordinary CPU tensors that are mapped from files. Each file goes with its tensor."""

    def __init__(self, piece: int) -> None:
        self.piece = piece
        self._mappings: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu and tensor.untyped_storage().data_ptr() in self._mappings

    def __len__(self) -> int:
        return len(self._mappings)

    def copy_of(self, tensor: torch.Tensor, dtype: torch.dtype, folder: Path) -> torch.Tensor:
        """Copy a tensor from any device to the disk of `folder`, a piece at a time."""
        source = self.source_of(tensor, dtype)
        size = size_of(source)
        with tempfile.TemporaryFile(dir=folder) as file:
            UncachedFile(file.fileno(), self.piece).write_sources([source])
            address = _map(None, size, mmap.MAP_SHARED, file.fileno())
        if tensor.is_cpu:  # glibc seldom reuses the aligned blocks that were gathered into
            memory.trim_heap()
        self._mappings[address] = mapping = (ctypes.c_char * size).from_address(address)
        weakref.finalize(mapping, _libc.munmap, address, size).atexit = False
        return torch.frombuffer(mapping, dtype=dtype).resize_(source.shape)

    def source_of(self, tensor: torch.Tensor, dtype: torch.dtype) -> TensorSource:
        """Return a source that lets go of a file's pages once it has read them."""
        return _ReadOnce(tensor, dtype, self)

    def drop_pages(self, address: int) -> None:
        """Give up the memory of the storage at that address, if it is in a file."""
        if (mapping := self._mappings.get(address)) is not None:
            for advice in (_MADV_PAGEOUT, mmap.MADV_DONTNEED):  # Linux before 5.4 lacks the first
                _libc.madvise(address, len(mapping), advice)

    def move_to_memory(self) -> None:
        """Free the disk, by putting memory with the same bytes in the place of each mapping."""
        for address, mapping in list(self._mappings.items()):
            del self._mappings[address]
            copy = bytes(mapping)
            _map(address, len(copy), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1)
            ctypes.memmove(address, copy, len(copy))


def _map(address: int | None, size: int, flags: int, descriptor: int) -> int:
    """Unlike Python's `mmap`, this keeps no descriptor, of which a process has few."""
    found: int = _libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    if found == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return found


class _ReadOnce(TensorSource):
    def __init__(self, tensor: torch.Tensor, dtype: torch.dtype, files: FileBacked) -> None:
        super().__init__(tensor, dtype_name(dtype))
        self._files, self._address = files, tensor.untyped_storage().data_ptr()

    def copy_out(self, start: int, stop: int, buffer: Buffer, at: int) -> None:
        super().copy_out(start, stop, buffer, at)
        self._files.drop_pages(self._address)
