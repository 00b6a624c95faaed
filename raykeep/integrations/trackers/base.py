"""Keeps one tracked run in step with `metrics.jsonl`, through deaths, resumes and rollbacks.

Each row goes out with how far the tracker has then got. A new launch asks the tracker for that, and
sends the rest, so a kill or an outage neither loses a step nor repeats one.
"""

import math
import time
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any, ClassVar

import raykeep

STEPS, ROLLBACKS, CHANGE = "raykeep/steps", "raykeep/rollbacks", "raykeep/change"
_RETRY_SECONDS = 15.0
_MOST_VALUES = 900  # in one write; MLflow takes 1000

Point = tuple[int, dict[str, float]]  # a step, and its values


def require(package: str, extra: str) -> None:
    if find_spec(package) is None:
        raise raykeep.RaykeepError(f"this tracker needs {package}: pip install {extra}")


class Tracker(raykeep.Callback):
    """A tracker that cannot replace a step gets the steps that are done again under a prefix."""

    replaces: ClassVar[bool] = False
    run: raykeep.RunView

    def open(self, status: Mapping[str, Any]) -> Mapping[str, float]:
        """Open the tracked run, and return the last value of each metric that it has."""
        raise NotImplementedError

    def write(self, points: list[Point]) -> None:
        raise NotImplementedError

    def close(self, state: str) -> None:
        """End the tracked run for this launch."""

    def on_start(self, run: raykeep.RunView) -> None:
        self.run, self._retry_at = run, 0.0
        self._next: int | None = None  # the step to send, while the tracked run is open
        self._has_begun = False

    def on_resume(self, step: int) -> None:
        self._has_begun = True
        self._catch_up()

    def on_step(self, step: int, metrics: dict[str, Any]) -> None:
        self._has_begun = True
        if self._next is None or step >= self._next:
            self._catch_up()

    def on_end(self, status: dict[str, Any]) -> None:
        if self._has_begun:
            self._retry_at = 0.0
            self._catch_up()
            self.close(status["state"])

    def _catch_up(self) -> None:
        if time.monotonic() < self._retry_at:
            return
        try:
            first = self._open() if self._next is None else self._next
            self._next = first
            for points in self._batches(first):
                self.write(points)
                self._next = points[-1][0] + 1
        except Exception:
            self._next, self._retry_at = None, time.monotonic() + _RETRY_SECONDS
            raise

    def _open(self) -> int:
        """Return the first step that the tracker lacks."""
        status = self.run.status()
        last, rollbacks = self.open(status), status["rollbacks"]
        self._changes = {each["step"] for each in status["changes"]}
        self._rollbacks, self._prefix = len(rollbacks), f"redone-{len(rollbacks)}/"
        held, unseen = int(last.get(STEPS, 0)), rollbacks[int(last.get(ROLLBACKS, 0)) :]
        first = min([held, *(each["step"] for each in unseen)])
        self._held = 0 if self.replaces else held
        redone = int(last.get(self._prefix + STEPS, 0))
        return first if self.replaces else min(max(first, redone), held)

    def _batches(self, first: int) -> Iterator[list[Point]]:
        points, size = list[Point](), 0
        for row in self.run.rows(first):
            values = self._values(step := row.pop("step"), row)
            if points and size + len(values) > _MOST_VALUES:
                yield points
                points, size = [], 0
            points.append((step, values))
            size += len(values)
        if points:
            yield points

    def _values(self, step: int, row: Mapping[str, Any]) -> dict[str, float]:
        values = dict(_numbers(row, ""))
        if step in self._changes:
            values[CHANGE] = 1.0
        values[STEPS] = step + 1
        if step < self._held:
            return {self._prefix + key: value for key, value in values.items()}
        return values | {ROLLBACKS: self._rollbacks}


def _numbers(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and math.isfinite(value):
            yield prefix + key, float(value)
