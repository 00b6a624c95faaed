"""Tells a memory leak from a warm-up or a sawtooth, and decides what to do. Pure functions.

A series holds one process's memory at the end of each step. Its floor at a step is the least that
it has held since, which is the memory that it has not given back. Growth is the longest recent
stretch in which that floor has risen in a straight line, to well above the usual highs of the last
200 steps. Noise and spikes do not raise the floor, a warm-up and a jump are not straight, and a
sawtooth reaches no new high. Growth matters if its line meets the limit before the run ends. It is
then warned of once it has lasted 16 steps, mostly after the first 100, or has taken a quarter of
the headroom. The actor is restarted once it has taken two thirds, or only a margin is left.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import accumulate

MIB = 1 << 20
HISTORY = 1536  # steps
LEAST_STEPS = 5  # before a rate means anything
_SURE_STEPS = 16
_START_UP = 100  # steps
_LEAST_GROWTH = 32 * MIB
_BEND = 1 / 6  # how far a straight floor may stray from its line, as a share of its rise


@dataclass(frozen=True)
class Growth:
    rate: float  # bytes a step
    grown: int
    steps: int
    is_sure: bool = False  # it has lasted, and is no part of start-up


class Action(Enum):
    WATCH = "watch"
    WARN = "warn"
    RESTART = "restart"


def growth_of(series: Sequence[int]) -> Growth | None:
    """Return the growth that the series ends in, if there is any."""
    floor = list(accumulate(reversed(series), min))  # by how many steps ago
    if not (span := _straight_span(floor)):
        return None
    grown, before = floor[0] - floor[span], sorted(series[-2 * _START_UP : -span - 1])
    # The highest eighth of those steps is left out, as they may have held a save's buffers.
    if before and floor[0] - before[len(before) * 7 // 8] < grown * 3 / 4:
        return None
    later = span * 3 // 4  # a stretch may take in a few calm steps at its start
    rate = (floor[0] - floor[later]) / later
    steps = min(round(grown / rate), span)
    is_sure = steps >= _SURE_STEPS and len(series) - steps / 2 > _START_UP
    return Growth(rate, grown, steps, is_sure)


def _straight_span(floor: Sequence[int]) -> int:
    """Return for how many steps the floor has risen in a straight line, or 0."""
    span = len(floor) - 1
    while span >= 2 and (grown := floor[0] - floor[span]) >= _LEAST_GROWTH:
        # A floor never falls, so some points of a long one are enough.
        levelled = [floor[ago] + grown * ago / span for ago in range(0, span, span // 32 + 1)]
        if max(levelled) - min(levelled) <= _BEND * grown:
            return span
        span = span * 9 // 10
    return 0


class Trend:
    """A series that is being added to, and its growth.

    Growth does not show at a spike or high on a tooth, which is just when headroom is least. So it
    is held for a third as long as it has lasted, unless half of it is given back.
    """

    def __init__(self, series: Iterable[int] = ()) -> None:
        self.series = deque(series, maxlen=HISTORY)
        self.growth: Growth | None = None
        self._steps_held = self._least_size = 0

    def add(self, size: int) -> None:
        self.series.append(size)
        self._steps_held -= 1
        if growth := growth_of(list(self.series)):
            self.growth = growth
            self._steps_held, self._least_size = growth.steps // 3, size - growth.grown // 2
        elif self._steps_held < 0 or size < self._least_size:
            self.growth = None


def action_for(growth: Growth, headroom: int, node_rate: float, steps_left: int) -> Action:
    """Decide at a step's end. `node_rate` is the growth of all actors that share `headroom`."""
    margin = 256 * MIB + 4 * node_rate  # for the save that comes before a restart, and four steps
    if headroom - node_rate * steps_left > margin or not steps_left:
        return Action.WATCH
    taken = growth.grown * node_rate / growth.rate
    if headroom < margin and taken >= headroom / 2:
        return Action.RESTART
    if growth.steps < LEAST_STEPS:
        return Action.WATCH
    if taken >= 2 * headroom:  # the rest is for what a step needs for a moment
        return Action.RESTART
    return Action.WARN if growth.is_sure or taken >= headroom / 3 else Action.WATCH


def is_worth_a_warning(growth: Growth, headroom: int) -> bool:
    """Decide for a process that is sampled by the clock, and has no last step or restart.

    Its growth must have taken a hundredth of the headroom. During start-up it must also be more
    than imports explain.
    """
    is_beyond_imports = growth.steps >= 2 * _SURE_STEPS and growth.grown >= 1024 * MIB
    return 100 * growth.grown >= headroom and (growth.is_sure or is_beyond_imports)


def is_news(rate: float, rate_when_warned: float | None) -> bool:
    """Say whether to warn. A leak is warned of once, and a much faster one is another leak."""
    return rate_when_warned is None or rate > 4 * rate_when_warned
