"""Reads the GPUs through NVML, on a thread that may hang with the driver and stall nothing else."""

import os
import threading
import time
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from raykeep.util.log import ignoring

_TIMEOUT = 0.2  # then the last reading has to do
_STALE_SECONDS = 5.0


class Gpu(NamedTuple):
    readings: dict[str, Any]
    holders: dict[int, int]  # bytes, by NVML's pids


@cache
def _nvml() -> Any:
    with ignoring(Exception):  # no driver
        import pynvml

        pynvml.nvmlInit()
        return pynvml
    return None


def read() -> list[Gpu]:
    found: list[Gpu] = []
    if (nvml := _nvml()) is None:
        return found
    with ignoring(nvml.NVMLError):
        for index in range(nvml.nvmlDeviceGetCount()):
            gpu: dict[str, Any] = {"index": index, "size": None, "used": None, "busy": None}
            holders: dict[int, int] = {}
            found.append(Gpu(gpu, holders))
            try:
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                usage = nvml.nvmlDeviceGetMemoryInfo(handle)
                gpu |= {"size": usage.total, "used": usage.used}
                for process in nvml.nvmlDeviceGetComputeRunningProcesses(handle):
                    holders[process.pid] = process.usedGpuMemory or 0
                gpu["busy"] = nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
            except nvml.NVMLError as error:  # it has fallen off the bus, say
                gpu["error"] = str(error)
    return found


def driver_cuda_version() -> tuple[int, int] | None:
    """Return the newest CUDA that the driver supports."""
    if (nvml := _nvml()) is not None:
        with ignoring(nvml.NVMLError):
            number = nvml.nvmlSystemGetCudaDriverVersion()
            return number // 1000, number % 1000 // 10
    return None


class GpuReader:
    def __init__(self) -> None:
        self._last: list[Gpu] = []
        self._thread: threading.Thread | None = None
        self._began = 0.0

    def latest(self, timeout: float = _TIMEOUT) -> list[Gpu]:
        """Return a new reading if one comes in time. One that is long overdue is an error."""
        if self._thread is None or not self._thread.is_alive():
            self._began = time.monotonic()
            self._thread = threading.Thread(target=self._read, name="raykeep-nvml", daemon=True)
            with ignoring(RuntimeError):  # no thread to be had
                self._thread.start()
                self._thread.join(timeout)
        waited = time.monotonic() - self._began
        if not self._thread.is_alive() or waited < _STALE_SECONDS:
            return self._last
        stale = {"used": None, "busy": None, "error": f"NVML has not answered for {waited:.0f} s"}
        known = [each.readings for each in self._last] or [{"index": 0, "size": None}]
        return [Gpu(readings | stale, {}) for readings in known]

    def _read(self) -> None:
        self._last = read()


def held_by(pids: Iterable[int], gpus: Iterable[Gpu], proc: Path = Path("/proc")) -> int | None:
    """Return the bytes that these processes hold on all GPUs, or None if NVML does not tell.

    In a container it may give the host's pids. So one counts only if the process that has that pid
    here has a GPU open, and a process with one open that NVML does not list is unknown.
    """
    holders: list[Mapping[int, int]] = [each.holders for each in gpus]
    if not any(holders):
        return None
    users = [pid for pid in pids if _has_a_gpu_open(proc / str(pid))]
    sizes = [each[pid] for each in holders for pid in users if pid in each]
    return sum(sizes) if sizes or not users else None


def _has_a_gpu_open(process: Path) -> bool:
    with ignoring(OSError):
        for path in (process / "fd").iterdir():
            with ignoring(OSError):
                if os.readlink(path).startswith(("/dev/nvidia", "/dev/dxg")):
                    return True
    return False
