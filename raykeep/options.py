"""Defines the options for keeping snapshots and for the guard against divergence."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from raykeep.errors import RaykeepError

_MODES = "auto", "max", "min"
# Words that leave a metric's direction as it is, as in `eval/loss` and `val/acc/mean@1`.
_NEUTRAL = r"(?:mean|avg|average|total|train|training|val|valid|validation|eval|test)(?:@\d+)?"
_END = rf"(?:[\W_]{_NEUTRAL})*$"
_LESS_IS_BETTER = re.compile(rf"(?:^|[\W_])(?:loss|perplexity|ppl){_END}")
_MORE_IS_BETTER = re.compile(
    rf"(?:^|[\W_])(?:rewards?|accuracy|acc){_END}"
    rf"|(?:^|/)(?:{_NEUTRAL}_)*score{_END}"  # and no `toxicity_score`
    r"|^(?:held_out|reward/(?:exact_match|math|format))$"  # the recipes' own
)
_TURNED = re.compile(r"(?:^|[\W_])(?:neg|negative|negated|minus|inv|inverse|delta)[\W_]")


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
    """Return 1 if more of the metric is better, -1 if less is, and 0 if its name does not say."""
    if mode != "auto":
        return 1 if mode == "max" else -1
    if _TURNED.search(name := metric.lower()):
        return 0
    return bool(_MORE_IS_BETTER.search(name)) - bool(_LESS_IS_BETTER.search(name))


def _require_whole(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise RaykeepError(f"{name} must be a whole number from {least}, not {value!r}")


def _require_metric(name: str, metric: object, mode_name: str, mode: str) -> None:
    if metric is not None and not (isinstance(metric, str) and metric):
        raise RaykeepError(f"{name} must be the name of a logged metric, not {metric!r}")
    if mode not in _MODES:
        raise RaykeepError(f"{mode_name} must be {', '.join(_MODES[:-1])} or min, not {mode!r}")
    if metric is not None and not direction(metric, mode):
        raise RaykeepError(
            f"{name} is {metric!r}, whose name does not say whether more or less is better. "
            f"Set {mode_name} to max or min"
        )
