"""Judges each step's health, and which snapshot is the last healthy one. It only computes.

A step's metrics come from the weights that it began with, so only the steps after a snapshot can
show that it is sound.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from statistics import fmean
from typing import Any

from raykeep.options import Divergence, direction
from raykeep.store.mark import Health
from raykeep.store.metrics import number

METRIC, WEIGHTS, COLLAPSE = "metric", "weights", "collapse"
_SKIPPED_UPDATES = "*skipped_updates"
_STRETCH, _SHORTEST_STRETCH = 5, 5  # of a metric's best level: in windows, and in values
_STANDARD_ERRORS = 6.0  # so that the worst window of a long run is not taken for a collapse


@dataclass
class StepLog:
    """What the script has said of the step that is under way."""

    row: dict[str, Any] = field(default_factory=dict)
    not_finite: set[str] = field(default_factory=set)  # keys, whose values are null in the row
    names: list[str] = field(default_factory=list)  # for its snapshot
    is_skipped: bool = False


def watched(keys: Collection[str], options: Divergence) -> list[str]:
    patterns = [each.lower() for each in options.watch]
    return sorted(
        key
        for key in keys
        if key == options.collapse or any(fnmatchcase(key.lower(), each) for each in patterns)
    )


def after_step(
    health: Health, options: Divergence, step: int, log: StepLog, nan_weights: Mapping[str, str]
) -> Health:
    """Judge a step. `nan_weights` names one, for each actor that has any."""
    value = number(log.row.get(options.collapse)) if options.collapse else None
    if value is not None:
        health = _with_value(health, options, step, value)
    since = step if health.since is None else health.since
    skips = [k for k, v in log.row.items() if fnmatchcase(k, _SKIPPED_UPDATES) and number(v)]
    if nan_weights:
        actor = min(nan_weights)
        kind, trouble = WEIGHTS, f"the weights of {actor} are NaN ({nan_weights[actor]})"
    elif collapse := _collapse(health, options):
        kind, (since, trouble) = COLLAPSE, collapse
    elif keys := watched(log.not_finite, options):
        verb = "is" if len(keys) == 1 else "are"
        kind, trouble = METRIC, f"{', '.join(keys[:3])} {verb} NaN or infinite"
    elif skips:
        kind, trouble = METRIC, f"updates are being skipped ({skips[0]} is {log.row[skips[0]]})"
    else:
        count = health.confirmations + (value is not None or options.collapse is None)
        return replace(health, trouble="", kind="", since=None, confirmations=count)
    return replace(health, trouble=trouble, kind=kind, since=since, candidate=None)


def awaits_its_save(health: Health, options: Divergence) -> bool:
    """Say whether the candidate is the last healthy snapshot as soon as it is whole."""
    needed = options.patience if options.collapse else 1
    return health.candidate is not None and health.confirmations >= needed


def after_snapshot(health: Health, options: Divergence, step: int) -> Health:
    """Make a new snapshot the candidate, unless an earlier one is still being confirmed."""
    if health.trouble or (health.candidate is not None and not awaits_its_save(health, options)):
        return health
    return replace(health, candidate=step, confirmations=0)


def _with_value(health: Health, options: Divergence, step: int, value: float) -> Health:
    """Add a value to the window. Those that leave it go to the stretch before it."""
    assert options.collapse is not None
    window, sign = options.patience, direction(options.collapse, options.mode)
    longest = max(_STRETCH * window, _SHORTEST_STRETCH)
    recent, peak = [*health.recent, (step, value)][-(longest + window) :], health.peak
    if len(stretch := [each for _, each in recent[:-window]]) >= _SHORTEST_STRETCH:
        level = fmean(stretch)
        if peak is None or len(stretch) > peak[2] or sign * level > sign * peak[0]:
            peak = level, _deviation(stretch), len(stretch)
    return replace(health, recent=recent, peak=peak)


def _collapse(health: Health, options: Divergence) -> tuple[int, str] | None:
    """Return the step at which a collapse began, and the words for it."""
    if health.peak is None or options.collapse is None:
        return None
    (level, deviation, count), sign = health.peak, direction(options.collapse, options.mode)
    window = health.recent[-options.patience :]
    # A bounded metric's best stretch is also a calm one.
    deviation = max(deviation, _deviation([v for _, v in health.recent[: -options.patience]]))
    noise = _STANDARD_ERRORS * deviation * math.sqrt(1 / count + 1 / len(window))
    margin, mean = max(options.drop * abs(level), noise), fmean(v for _, v in window)
    if sign * (level - mean) <= margin:
        return None
    began = next((step for step, v in window if sign * (level - v) > margin), window[0][0])
    return began, f"{options.collapse} has collapsed from {level:.4g} to {mean:.4g}"


def _deviation(values: list[float]) -> float:
    mean = fmean(values or [0.0])
    return math.hypot(*(each - mean for each in values)) / math.sqrt(max(len(values) - 1, 1))
