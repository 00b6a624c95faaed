"""Time and peak host memory of one action."""

import ctypes
import gc
import os
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    memory: float  # MiB: the peak of extra resident memory plus the peak of extra dirty page cache


def _mib(path: str, *fields: str) -> float:
    text = Path(path).read_text()
    return sum(int(re.findall(rf"^{field}:\s+(\d+)", text, re.M)[0]) for field in fields) / 1024


def _dirty() -> float:
    """Of the whole machine, so nothing else should be writing."""
    return _mib("/proc/meminfo", "Dirty", "Writeback")


def measure(action: Callable[[], object]) -> Cost:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or an earlier contender's freed heap would hide this one's
    os.sync()
    done, dirty = threading.Event(), [_dirty()]

    def sample() -> None:
        while not done.wait(0.01):
            dirty.append(_dirty())

    sampler = threading.Thread(target=sample)
    sampler.start()
    Path("/proc/self/clear_refs").write_text("5")  # resets the kernel's high-water mark
    resident = _mib("/proc/self/status", "VmRSS")
    started = time.perf_counter()
    try:
        action()
        seconds = time.perf_counter() - started
    finally:
        done.set()
        sampler.join()
    return Cost(seconds, _mib("/proc/self/status", "VmHWM") - resident + max(dirty) - dirty[0])


def evict(folder: Path) -> None:
    """Drop the folder's files from the page cache."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
