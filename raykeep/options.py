"""Defines the options for keeping snapshots and for the guard against divergence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from raykeep.errors import RaykeepError

_MODES = "auto", "max", "min"


@dataclass(frozen=True)
class Snapshots:
    """Which snapshots to keep, beside the last few and those that `run.snapshot` has named."""

    every: int = 0  # steps
    keep: int = 5  # of those
    best: str | None = None  # a logged metric
    mode: str = "auto"

    def __post_init__(self) -> None:
        _require_whole("snapshots.every", self.every, 0)
        _require_whole("snapshots.keep", self.keep, 1)
        _require_metric("snapshots.best", self.best, "snapshots.mode", self.mode)


@dataclass(frozen=True)
class Divergence:
    """When a run counts as diverged, and how often it is then rolled back before it stops."""

    patience: int = 10  # troubled steps in a row; with 0 it only warns
    watch: list[str] = field(default_factory=lambda: ["*loss*", "*grad_norm*", "reward"])
    collapse: str | None = None  # a logged metric
    drop: float = 0.5  # the share of its best level that it loses in a collapse
    mode: str = "auto"
    rollbacks: int = 0

    def __post_init__(self) -> None:
        _require_whole("divergence.patience", self.patience, 0)
        _require_whole("divergence.rollbacks", self.rollbacks, 0)
        _require_metric("divergence.collapse", self.collapse, "divergence.mode", self.mode)
        is_list = isinstance(self.watch, Sequence) and not isinstance(self.watch, str)
        if not is_list or not all(isinstance(each, str) for each in self.watch):
            raise RaykeepError(f"divergence.watch must be a list of names, not {self.watch!r}")
        if not isinstance(self.drop, int | float) or not 0 < self.drop < math.inf:
            raise RaykeepError(f"divergence.drop must be a number above 0, not {self.drop!r}")
        if not self.patience and (self.rollbacks or self.collapse):
            raise RaykeepError("divergence.rollbacks and .collapse need a patience of at least 1")


def direction(metric: str, mode: str) -> int:
    """Return 1 if more of the metric is better, and -1 if less is."""
    return -1 if mode == "min" or (mode == "auto" and "loss" in metric.lower()) else 1


def _require_whole(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise RaykeepError(f"{name} must be a whole number from {least}, not {value!r}")


def _require_metric(name: str, metric: object, mode_name: str, mode: object) -> None:
    if metric is not None and not (isinstance(metric, str) and metric):
        raise RaykeepError(f"{name} must be the name of a logged metric, not {metric!r}")
    if mode not in _MODES:
        raise RaykeepError(f"{mode_name} must be {', '.join(_MODES[:-1])} or min, not {mode!r}")
