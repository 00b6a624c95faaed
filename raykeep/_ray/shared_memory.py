"""Maps memory of Ray's object store, or of a file, a second time: writable, and with no copy.

Ray hands out arrays that are read-only. A kept method's are its own to change, and with a private
mapping only the pages that it does change are copied.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy

from raykeep._ray import runtime
from raykeep.util.log import ignoring

_LEAST = 16 << 20  # less is copied, which leaves the object store free to drop it
_NO_RESERVE = 0x4000  # MAP_NORESERVE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def map_file(fd: int, offset: int, size: int, writable: bool) -> Any:
    """Return a private mapping as a ctypes array. Unlike an `mmap`, it keeps no file open."""
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    address = _libc.mmap(None, size, protection, mmap.MAP_PRIVATE | _NO_RESERVE, fd, offset)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    mapping = (ctypes.c_char * size).from_address(address)
    weakref.finalize(mapping, _libc.munmap, address, size).atexit = False
    return mapping


def copy_on_write(views: Sequence[memoryview]) -> list[memoryview] | None:
    """Return writable views with the same bytes. None unless all lie in one file that is found."""
    if sum(each.nbytes for each in views) < _LEAST or not all(each.readonly for each in views):
        return None
    starts = [numpy.frombuffer(each, numpy.uint8).ctypes.data for each in views]
    low = min(starts) - min(starts) % mmap.PAGESIZE
    high = max(start + each.nbytes for start, each in zip(starts, views, strict=True))
    with ignoring(OSError):
        if (found := _file_at(low, high)) is not None:
            with found[0].open("rb") as file:
                mapping = map_file(file.fileno(), found[1], high - low, True)
            mapping.originals = views  # or Ray would give those pages to another object
            whole = memoryview(mapping).cast("B")
            return [whole[s - low :][: each.nbytes] for s, each in zip(starts, views, strict=True)]
    return None


def _file_at(low: int, high: int) -> tuple[Path, int] | None:
    """Return a path to the file that is mapped at these addresses, and the offset in it."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        start, stop = (int(each, 16) for each in line.partition(b" ")[0].split(b"-"))
        if start <= low and high <= stop:
            _, access, offset, device, inode, *name = line.split(maxsplit=5)
            wanted = os.makedev(*(int(each, 16) for each in device.split(b":"))), int(inode)
            if not name or access == b"rw-p":  # whose pages may no longer be the file's
                return None
            # The object store's file has no name, and only the raylet keeps it open.
            is_shared, held = access.endswith(b"s"), Path(f"/proc/{runtime.raylet_pid()}/fd")
            for path in held.iterdir() if is_shared else [Path(os.fsdecode(name[0]))]:
                with ignoring(OSError):
                    if ((status := path.stat()).st_dev, status.st_ino) == wanted:
                        return path, int(offset, 16) + low - start
    return None
