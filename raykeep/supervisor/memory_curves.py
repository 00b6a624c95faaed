"""Records each process's memory over time, and warns of steady growth."""

import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from raykeep.rules.creep import HISTORY, Trend, is_news, is_worth_a_warning
from raykeep.util import jsonl
from raykeep.util.memory import amount

_LEAST_SECONDS, _LEAST_GROWTH = 10.0, 128 << 20  # imports take less time, or add less
_LONGEST_GAP = 60.0
_VERSION = 1  # of a row


class MemoryCurve:
    """Takes a sample each second. Its series holds the floor of ever longer spans."""

    def __init__(self) -> None:
        self.recent: deque[tuple[float, int, int]] = deque(maxlen=120)  # time, its own, the node's
        self._trend = Trend()
        self._pending: list[int] = []
        self._span = 1
        self._rate_when_warned: float | None = None  # bytes a second

    @property
    def size(self) -> int:
        return self.recent[-1][1] if self.recent else 0

    def add(self, now: float, size: int, node_used: int) -> None:
        self.recent.append((round(now, 1), size, node_used))
        self._pending.append(size)
        if len(self._pending) < self._span:
            return
        if len(series := self._trend.series) == HISTORY:
            self._trend = Trend(min(series[n], series[n + 1]) for n in range(0, HISTORY, 2))
            self._span *= 2
        self._trend.add(min(self._pending))
        self._pending.clear()

    def growth(self) -> str | None:
        growth = self._trend.growth
        if not growth or growth.steps * self._span < _LEAST_SECONDS or growth.grown < _LEAST_GROWTH:
            return None
        rate, seen = growth.rate / self._span * 60, duration(growth.steps * self._span)
        return f"has grown {amount(rate)} a minute for {seen}, to {amount(self.size)}"

    def warning(self, headroom: int) -> str | None:
        """Return a warning if the growth calls for one now."""
        if (text := self.growth()) is None or (growth := self._trend.growth) is None:
            return None
        rate = growth.rate / self._span
        if not (is_news(rate, self._rate_when_warned) and is_worth_a_warning(growth, headroom)):
            return None
        self._rate_when_warned, seconds_left = rate, max(headroom, 0) / rate
        return f"{text}; at that rate memory runs out in {duration(seconds_left)}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


class MemoryLog:
    """Writes a row a second at first and later one a minute, so that a week is some megabytes."""

    def __init__(self, path: Path, attempt: int) -> None:
        self._path = path
        self._attempt = attempt
        self._began = self._due = time.monotonic()
        self._peaks: dict[int, int] = {}
        self._named: dict[int, str] = {}

    def add(self, node_used: int, processes: Mapping[int, tuple[str, int]]) -> None:
        for pid, (_, size) in processes.items():
            self._peaks[pid] = max(size, self._peaks.get(pid, 0))
        if (now := time.monotonic()) >= self._due:
            self._due = now + min((now - self._began) / 300, _LONGEST_GAP)
            names = {pid: name for pid, (name, _) in processes.items()}
            row = {
                "version": _VERSION,
                "time": round(time.time(), 1),
                "attempt": self._attempt,
                "node": node_used,
                "memory": self._peaks,
                "names": {pid: n for pid, n in names.items() if self._named.get(pid) != n},
            }
            self._peaks, self._named = {}, names
            jsonl.append(self._path, [row])
