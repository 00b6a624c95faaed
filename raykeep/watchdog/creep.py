"""Tells a memory leak from a warm-up or a sawtooth, and decides what to do. Pure functions.

A series holds one actor's memory at the end of each step, so what a step takes and gives back is
not in it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

MIB = 1 << 20
HISTORY = 1536  # steps
LEAST_STEPS = 5  # before growth is believed
_LEAST_GROWTH = 32 * MIB
_LONG = 200  # steps; no warm-up and no tooth is taken to last longer
_STEPS_OF_MARGIN = 4
_REACH = 100  # a forecast goes at most this many times as far as the growth has been seen
_MARGIN = 256 * MIB  # for the save that comes before a restart


@dataclass(frozen=True)
class Growth:
    rate: float  # bytes a step
    grown: int
    steps: int


class Action(Enum):
    WATCH = "watch"
    WARN = "warn"
    RESTART = "restart"


def growth_of(series: Sequence[int]) -> Growth | None:
    """Find the longest recent stretch in which the floor has risen steadily, to a new high."""
    if len(series) < 3 or series[-1] <= max(series[:-1]):
        return None
    thirds, third = {len(series) // 3}, 1
    while 3 * third < len(series):
        thirds.add(third)
        third *= 2
    fits = (_steady(series[-3 * third :], third) for third in sorted(thirds, reverse=True))
    return next(filter(None, fits), None)


def _steady(stretch: Sequence[int], third: int) -> Growth | None:
    first, second, last = (min(stretch[n * third : (n + 1) * third]) for n in range(3))
    early, late, grown = second - first, last - second, stretch[-1] - first
    # A warm-up slows down, and one jump leaves either half flat.
    steady = 0.6 * early <= late <= 4 * early
    goes_on = third == 1 or stretch[-1] - last >= 0.25 * late
    if grown < _LEAST_GROWTH or early <= 0 or not (steady and goes_on):
        return None
    # The stretch may begin before the leak did.
    return Growth(max(early + late, 2 * late) / (2 * third), grown, len(stretch) - 1)


def action_for(growth: Growth, headroom: int, node_rate: float, steps_left: int) -> Action:
    """Decide at a step's end. `node_rate` is the growth of all actors that share `headroom`.

    The first tooth of a saw looks like a leak. So growth is believed only once it has gone on for
    long or has taken a good part of the headroom, and matters only if the run would not end first.
    """
    margin = _MARGIN + _STEPS_OF_MARGIN * node_rate
    if headroom - node_rate * steps_left > margin or not steps_left:
        return Action.WATCH
    taken = growth.grown * node_rate / growth.rate
    if headroom < margin and taken >= headroom / 2:
        return Action.RESTART
    if growth.steps < LEAST_STEPS:
        return Action.WATCH
    if taken >= 2 * headroom:  # the rest is for what a step needs for a moment
        return Action.RESTART
    return Action.WARN if taken >= headroom / 3 or growth.steps >= _LONG else Action.WATCH


def is_worth_a_warning(growth: Growth, headroom: int, headroom_when_warned: int | None) -> bool:
    """Decide for a process that is sampled by the clock, and has no last step or restart.

    It is warned of once, and again each time that three quarters of the headroom have gone since.
    """
    is_in_reach = max(headroom, 0) / growth.rate <= _REACH * growth.steps
    return is_in_reach and (headroom_when_warned is None or headroom < headroom_when_warned / 4)
