"""Defines the options for keeping snapshots and for the guard against divergence."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta

from raykeep.errors import RaykeepError
from raykeep.util.allowed import Allowed, Positive, check_fields

_MODE = Allowed("auto, max or min", Literal["auto", "max", "min"])
_METRIC = Allowed("the name of a logged metric", Annotated[str, Meta(min_length=1)])
_FROM_0 = Allowed("a whole number from 0", Annotated[int, Meta(ge=0)])
_FROM_1 = Allowed("a whole number from 1", Annotated[int, Meta(ge=1)])
_NAMES = Allowed("a list of names", list[str])
_SHARE = Allowed("a number above 0", Positive)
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

    every: Annotated[int, _FROM_0] = 0  # steps
    keep: Annotated[int, _FROM_1] = 5  # of those
    best: Annotated[str | None, _METRIC] = None
    mode: Annotated[str, _MODE] = "auto"

    def __post_init__(self) -> None:
        check_fields(self, "snapshots.")
        _require_direction("snapshots.best", self.best, "snapshots.mode", self.mode)


@dataclass(frozen=True)
class Divergence:
    """When a run counts as diverged, and how often it is then rolled back before it stops."""

    patience: Annotated[int, _FROM_0] = 10  # troubled steps in a row; with 0 it only warns
    watch: Annotated[list[str], _NAMES] = field(
        default_factory=lambda: ["*loss*", "*grad_norm*", "reward"]
    )
    collapse: Annotated[str | None, _METRIC] = None
    drop: Annotated[float, _SHARE] = 0.5  # the share of its best level that it loses in a collapse
    mode: Annotated[str, _MODE] = "auto"
    rollbacks: Annotated[int, _FROM_0] = 0

    def __post_init__(self) -> None:
        check_fields(self, "divergence.")
        _require_direction("divergence.collapse", self.collapse, "divergence.mode", self.mode)
        if not self.patience and (self.rollbacks or self.collapse):
            raise RaykeepError("divergence.rollbacks and .collapse need a patience of at least 1")


def direction(metric: str, mode: str) -> int:
    """Return 1 if more of the metric is better, -1 if less is, and 0 if its name does not say."""
    if mode != "auto":
        return 1 if mode == "max" else -1
    if _TURNED.search(name := metric.lower()):
        return 0
    return bool(_MORE_IS_BETTER.search(name)) - bool(_LESS_IS_BETTER.search(name))


def _require_direction(name: str, metric: str | None, mode_name: str, mode: str) -> None:
    if metric is not None and not direction(metric, mode):
        raise RaykeepError(
            f"{name} is {metric!r}, whose name does not say whether more or less is better. "
            f"Set {mode_name} to max or min"
        )
