"""Collects what the kernel can tell of a process's end, from readings taken shortly before."""

from pathlib import Path
from typing import Any

from raykeep.probe import readings
from raykeep.probe.kernel_log import KernelLog

_SHM = Path("/dev/shm")


class KernelEvidence:
    def __init__(self) -> None:
        self._kernel_log = KernelLog()
        self._oom_kills = [readings.oom_kills()] * 2  # at the last two looks
        self._shm: dict[str, int] | None = None
        self._memory_limit: int | None = None

    def sample(self, memory_limit: int) -> None:
        self._kernel_log.catch_up()
        self._oom_kills = [self._oom_kills[1], readings.oom_kills()]
        self._shm, self._memory_limit = readings.space(_SHM), memory_limit

    def evidence_for(self, pid: int) -> dict[str, Any]:
        """Return what is known of a process that has just died, as fields of `Evidence`."""
        before, now = self._oom_kills[0], readings.oom_kills()
        kernel_log, others_killed = self._kernel_log.about([pid])
        spaces = filter(None, (self._shm, readings.space(_SHM)))
        return {
            "oom_kills": now[1] - before[1] if now and before else 0,
            "oom_counter": now[0] if now else "",
            "kernel_log": kernel_log,
            "others_killed": others_killed,
            "shm_free": min((each["free"] for each in spaces), default=None),
            "memory_limit": self._memory_limit,
        }
