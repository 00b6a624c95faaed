"""Tells a memory leak from a warm-up or a sawtooth, and decides what to do. Pure functions.

A series holds one actor's memory at the end of each step, so what a step takes and gives back is
not in it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import chain
from operator import sub
from statistics import linear_regression

MIB = 1 << 20
HISTORY = 1536  # steps
LEAST_STEPS = 5  # before growth is believed
_SUDDEN_STEPS = 12  # before growth that breaks a calm is believed
_CALM_STEPS, _LEAST_CALM_STEPS, _START_UP = 60, 30, 20
_FIRST_TOOTH, _IMPORTS = 30, 1024 * MIB  # the samples and bytes that a start-up may well take
_LEAST_GROWTH = 32 * MIB
_THIRDS = sorted({round(1.3**n) for n in range(25)}, reverse=True)  # of the stretches to try
_LONG = 200  # steps; no warm-up and no tooth is taken to last longer
_STEPS_OF_MARGIN = 4
_REACH = 100  # a forecast goes at most this many times as far as the growth has been seen
_MARGIN = 256 * MIB  # for the save that comes before a restart


@dataclass(frozen=True)
class Growth:
    rate: float  # bytes a step
    grown: int
    steps: int
    is_sudden: bool = False  # it is far beyond the swings of the steps before it


class Action(Enum):
    WATCH = "watch"
    WARN = "warn"
    RESTART = "restart"


def growth_of(series: Sequence[int]) -> Growth | None:
    """Find the longest recent stretch in which the floor has risen steadily, to a new high."""
    if len(series) < 3 or series[-1] - min(series) < _LEAST_GROWTH:
        return None
    # Without spikes, such as a save's buffers. A rise shows in it two steps late.
    floor = list(map(min, series, series[1:], series[2:]))
    longest = len(floor) // 3
    thirds = [each for each in (longest, *_THIRDS) if 2 <= each <= longest]
    stretches = chain((floor[-3 * each :] for each in thirds), [series[-6:], series[-3:]])
    if (stretch := next(filter(_is_steady, stretches), None)) is None:
        return None
    (first, second, _), third = _floors(stretch), len(stretch) // 3
    rate = _rate(stretch)
    steps = 2 * third - 1 + min(round((second - first) / rate), third)
    grown = min(series[-1] - first, round(rate * (steps + 3)))  # the rest is a tooth or a spike
    past = floor[: -len(stretch)]
    # What start-up has freed again is no tooth.
    teeth = past[_START_UP if len(past) > 2 * _START_UP else 0 :][-2 * _LONG :]
    if stretch[-1] - max(teeth, default=0) < grown / 2:
        return None
    return Growth(rate, grown, steps, _breaks_a_calm(floor, steps))


def _floors(stretch: Sequence[int]) -> list[int]:
    third = len(stretch) // 3
    return [min(stretch[n * third : (n + 1) * third]) for n in range(3)]


def _slope(values: Sequence[int]) -> float:
    return linear_regression(range(len(values)), values).slope


def _rate(stretch: Sequence[int]) -> float:
    """Measure the last two thirds, as it may have begun in the first. Teeth would tilt a line."""
    (_, second, last), third = _floors(stretch), len(stretch) // 3
    of_floors, of_all = (last - second) / third, _slope(stretch[third:])
    return of_floors if _teeth(stretch) or of_all <= 0 else of_all


def _teeth(stretch: Sequence[int]) -> int:
    """Count the thirds in which it falls by much."""
    (_, second, last), third = _floors(stretch), len(stretch) // 3
    falls = enumerate(map(sub, stretch, stretch[1:]))
    return len({at // third for at, fall in falls if fall > (last - second) / 2})


def _is_steady(stretch: Sequence[int]) -> bool:
    (first, second, last), third = _floors(stretch), len(stretch) // 3
    early, late, latest = second - first, last - second, stretch[-1] - last
    # A warm-up slows down, and one jump leaves either half flat.
    if early <= 0 or not 0.75 * early <= late <= 4 * early:
        return False
    if third == 1:
        return last - first >= _LEAST_GROWTH
    # A slow drift is no account of a steep rise at its end, which is a stretch of its own.
    usual = max(max(stretch[third : 2 * third]) - second, late)
    if early + 2 * late < _LEAST_GROWTH or not 0.25 * late <= latest <= 1.25 * usual:
        return False
    if teeth := _teeth(stretch):  # their phases alone can raise three floors, but not the peaks too
        peaks = [-each for each in _floors([-each for each in stretch])]
        return teeth > 1 and min(peaks[1] - peaks[0], peaks[2] - peaks[1]) >= early / 2
    return _slope(stretch[third:]) >= 0.8 * _slope(stretch[: 2 * third])


def _breaks_a_calm(floor: Sequence[int], steps: int) -> bool:
    """Say whether the last `steps` rose in a straight line, far beyond the swings before them."""
    calm = floor[: -steps - 1][-_CALM_STEPS:]
    if len(calm) < _LEAST_CALM_STEPS:
        return False
    top, swing = max(calm), max(calm) - min(calm)
    rise = [each for each in floor[-steps - 1 :] if each > top + swing / 2]
    if len(rise) < 8 or rise[-1] - top < 3 * swing:
        return False
    early, late = _slope(rise[: len(rise) // 2 + 1]), _slope(rise[len(rise) // 2 :])
    return 0.75 * early <= late <= 1.5 * early


def action_for(growth: Growth, headroom: int, node_rate: float, steps_left: int) -> Action:
    """Decide at a step's end. `node_rate` is the growth of all actors that share `headroom`.

    The first tooth of a saw looks like a leak. So growth is believed only once it has broken a
    calm, gone on for long or taken a good part of the headroom. It matters only if the run would
    not end first.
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
    return Action.WARN if _is_believed(growth) or taken >= headroom / 3 else Action.WATCH


def is_worth_a_warning(growth: Growth, headroom: int) -> bool:
    """Decide for a process that is sampled by the clock, and has no last step or restart."""
    is_in_reach = max(headroom, 0) / growth.rate <= _REACH * growth.steps
    is_large = growth.steps >= _FIRST_TOOTH and growth.grown >= _IMPORTS
    return is_in_reach and (_is_believed(growth) or is_large)


def _is_believed(growth: Growth) -> bool:
    return growth.steps >= (_SUDDEN_STEPS if growth.is_sudden else _LONG)


def is_news(rate: float, rate_when_warned: float | None) -> bool:
    """Say whether to warn. A leak is warned of once, and a much faster one is another leak."""
    return rate_when_warned is None or rate > 4 * rate_when_warned
