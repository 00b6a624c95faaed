"""Finds the ranks that their peers keep waiting for.

Collectives make a call last equally long on every rank, so durations say nothing. Instead each
rank notes how far it is at the same moments, counted from the barrier at a step's end, which needs
no common clock. The slow one is the one that the others are ahead of.
"""

import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from statistics import median_low
from typing import NamedTuple

from raykeep.probe.client import PACE_THREAD
from raykeep.util.log import ignoring

_TICK = 0.05
_MOST_SAMPLES, _MOST_CALLS = 128, 1000  # of a step
_GOLDEN = 0.618034  # shifts each step's ticks, or a short step would always be seen at one phase


class Pace(NamedTuple):
    """One rank's step."""

    calls: list[tuple[Hashable, int]]  # in order, each with the number of its collectives
    # By tick: how many calls had finished, and the running one's collectives so far, if one ran.
    samples: dict[int, tuple[int, int | None]]


class PaceRecorder:
    def __init__(self, collectives_in_call: Callable[[], int | None]) -> None:
        self._collectives_in_call = collectives_in_call
        self._lock = threading.Lock()
        self._step, self._began, self._stride = -1, time.monotonic(), 1
        self._pace = self._last = Pace([], {})
        self._restarted = threading.Event()
        threading.Thread(target=self._run, name=PACE_THREAD, daemon=True).start()

    def after_call(self, key: Hashable, collectives: int) -> None:
        if len(self._pace.calls) < _MOST_CALLS:
            self._pace.calls.append((key, collectives))

    def take(self, step: int) -> Pace:
        """Return the step that has ended, and begin the next. The driver may ask again."""
        with self._lock:
            if step != self._step:
                self._step, self._stride = step, 1
                self._began = time.monotonic() + step * _GOLDEN % 1 * _TICK
                self._last, self._pace = self._pace, Pace([], {})
                self._restarted.set()
            return self._last

    def _run(self) -> None:
        while True:
            began, stride = self._began, self._stride
            tick = (int((time.monotonic() - began) // (stride * _TICK)) + 1) * stride
            if self._restarted.wait(began + tick * _TICK - time.monotonic()):
                self._restarted.clear()
                continue
            with self._lock, ignoring(Exception):  # the user may be destroying a process group
                self._sample(tick)

    def _sample(self, tick: int) -> None:
        calls, samples = self._pace
        if len(calls) < _MOST_CALLS and not self._restarted.is_set():
            samples[tick] = len(calls), self._collectives_in_call()
        if tick >= _MOST_SAMPLES * self._stride:
            self._stride *= 2
            for each in [each for each in samples if each % self._stride]:
                del samples[each]


def times_behind(ranks: Sequence[Pace]) -> tuple[list[int], int]:
    """Count the ticks at which half of its peers were ahead of each rank, and those with a call.

    A call that only some ranks got does not count, nor do collectives that only some make.
    """
    totals = [dict(each.calls) for each in ranks]
    common = [key for key in totals[0] if all(key in each for each in totals)]
    alike = {key for key in common if len({each[key] for each in totals}) == 1}
    positions = [_positions(each, set(common), alike) for each in ranks]
    behind, busy = [0] * len(ranks), 0
    for tick in set(positions[0]).intersection(*positions):
        now = [each[tick] for each in positions]
        busy += any(collectives >= 0 for _, collectives in now)
        ordered = sorted(now)
        for rank, position in enumerate(now):
            ahead = len(now) - bisect_right(ordered, position)
            behind[rank] += position[1] >= 0 and 2 * ahead >= len(now) - 1
    return behind, busy


def _positions(
    pace: Pace, common: set[Hashable], alike: set[Hashable]
) -> dict[int, tuple[int, int]]:
    """Return by tick the common calls that were over, and the running one's collectives or -1."""
    keys = [key for key, _ in pace.calls]
    finished = [0, *accumulate(key in common for key in keys)]
    positions = {}
    for tick, (index, collectives) in pace.samples.items():
        key = keys[index] if index < len(keys) else None
        is_running = collectives is not None and key in common
        positions[tick] = finished[index], (collectives or 0) * (key in alike) if is_running else -1
    return positions


def beyond_peers(behind: Sequence[int], busy: int) -> list[float]:
    """Return the share of the time for which each rank was behind, less that of a typical one."""
    typical = median_low(behind)
    return [(each - typical) / busy for each in behind]
