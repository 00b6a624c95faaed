"""Reduces a run of any length to a few hundred points of metrics and step times."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from raykeep.panel.files import Rows
from raykeep.store.folder import RunFolder
from raykeep.store.timings import STEP_TIMES

_POINTS, _RECENT, _PACE, _METRICS = 400, 200, 50, 200
_NUMBERS = int, float
Span = tuple[float, float]


def _binned(rows: list[dict[str, Any]], width: int) -> Iterator[tuple[int, list[dict[str, Any]]]]:
    return ((key, list(some)) for key, some in groupby(rows, lambda row: row["step"] // width))


class Curves:
    """The mean of each numeric metric over equal numbers of steps. A NaN is stored as null."""

    def __init__(self, folder: RunFolder) -> None:
        self.rows = Rows(folder.metrics)
        self.width = 1
        self.latest: dict[str, Any] = {}
        self._sums: dict[str, dict[int, tuple[float, int]]] = {}
        # Of each metric's nulls, by bin: the first one's step, and how many there are.
        self._nulls: dict[str, dict[int, tuple[int, int]]] = {}

    @property
    def names(self) -> list[str]:
        return list(self._sums)

    def catch_up(self, end: int | None) -> None:
        for rows in filter(None, self.rows.new(end)):
            self.latest = rows[-1]
            while rows[-1]["step"] // self.width >= _POINTS:
                self._widen()
            for key, some in _binned(rows, self.width):
                for name in [*some[0], *sorted(set().union(*some) - some[0].keys())]:
                    numbers: list[Any] = [v for row in some if type(v := row.get(name)) in _NUMBERS]
                    if name == "step" or not (name in self._sums or len(self._sums) < _METRICS):
                        continue
                    if numbers:
                        _add(self._sums.setdefault(name, {}), key, sum(numbers), len(numbers))
                    if len(numbers) < len(some) and (
                        nulls := [row["step"] for row in some if row.get(name, 0) is None]
                    ):
                        self._sums.setdefault(name, {})
                        self._note_nulls(name, nulls[0], len(nulls))

    def _note_nulls(self, name: str, first: int, count: int) -> None:
        bins, key = self._nulls.setdefault(name, {}), first // self.width
        first, before = bins.get(key, (first, 0))
        bins[key] = first, before + count

    def _widen(self) -> None:
        self.width *= 2
        for name, narrow in self._sums.items():
            wide = self._sums[name] = {}
            for key, (total, count) in narrow.items():
                _add(wide, key // 2, total, count)
            for first, count in self._nulls.pop(name, {}).values():
                self._note_nulls(name, first, count)

    def nulls(self, name: str) -> list[list[int]]:
        """Return where a metric was no number: the first such step of each bin, and their count."""
        return [[first + 1, count] for first, count in self._nulls.get(name, {}).values()]

    def curve(self, name: str) -> list[list[Any]]:
        """Return a metric's steps and means. Steps count from 1 here, as in "step 3 of 20"."""
        empty = dict.fromkeys(self._nulls.get(name, {}), (math.nan, 1))
        sums, last = sorted((empty | self._sums.get(name, {})).items()), self.latest.get("step", 0)
        means = (total / count for _, (total, count) in sums)
        return [
            [min((key + 1) * self.width, last + 1) for key, _ in sums],
            [float(f"{mean:.10g}") if math.isfinite(mean) else None for mean in means],
        ]


def _add(sums: dict[int, tuple[float, int]], key: int, total: float, count: int) -> None:
    before = sums.get(key, (0.0, 0))
    sums[key] = before[0] + total, before[1] + count


class Times:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self.rows = folder, Rows(folder.step_times)
        self._width = 1
        # By launch and bin: the first and the last step, and when they began and ended.
        self._bins: dict[tuple[int, int], list[Any]] = {}
        self._recent: deque[list[Any]] = deque(maxlen=_RECENT)
        self.launches: dict[int, Span] = {}

    def catch_up(self) -> None:
        path = self._folder.step_times
        for stored in filter(None, self.rows.new()):
            rows = [STEP_TIMES.upgrade(row, row.get("version"), path) for row in stored]
            while rows[-1]["step"] // self._width >= _POINTS:
                self._width *= 2
                narrow, self._bins = self._bins, {}
                for (launch, key), bar in narrow.items():
                    self._extend((launch, key // 2), bar)
            for launch, of_launch in groupby(rows, lambda row: row["launch"]):
                for key, some in _binned(list(of_launch), self._width):
                    self._extend((launch, key), bar := _bar(some[0], some[-1]))
                    self.launches[launch] = self.launches.get(launch, bar[2:])[0], bar[3]
            self._recent.extend(_bar(row, row) for row in rows[-_RECENT:])

    def _extend(self, key: tuple[int, int], bar: list[Any]) -> None:
        known = self._bins.setdefault(key, bar)
        known[1], known[3] = bar[1], bar[3]

    def bars(self) -> list[list[Any]]:
        """Return the recent steps one by one, and the others in bins."""
        first = self._recent[0] if self._recent else [0] * 4
        older = [bar for bar in self._bins.values() if bar[0] < first[0]]
        cut = [[a, min(b, first[0] - 1), began, min(end, first[2])] for a, b, began, end in older]
        return [*cut, *self._recent]

    def pace(self) -> float | None:
        """Return the mean seconds of a recent step."""
        seconds = self.recent_seconds()
        return sum(seconds) / len(seconds) if seconds else None

    def recent_seconds(self) -> list[float]:
        return [ended - began for _, _, began, ended in self._recent][-_PACE:]

    def last_ended(self) -> float | None:
        return self._recent[-1][3] if self._recent else None


def _bar(first: dict[str, Any], last: dict[str, Any]) -> list[Any]:
    return [first["step"] + 1, last["step"] + 1, first["began"], last["ended"]]


def union(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for began, ended in sorted(spans):
        if merged and began <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], ended)
        else:
            merged.append((began, ended))
    return merged


def useful_share(working: Iterable[Span], lost: list[Span], held: float) -> float | None:
    """Return the share of the time in the loop or a recovery that was not lost."""
    whole, wasted = (sum(b - a for a, b in union(spans)) for spans in ([*working, *lost], lost))
    return max(1 - (wasted + held) / whole, 0.0) if whole > 0 else None
