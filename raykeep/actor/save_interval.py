"""Weighs what a save costs against the replay that it spares, at the run's own rate of deaths."""

import time
from collections.abc import Sequence

from raykeep.errors import RaykeepError
from raykeep.log import ignoring
from raykeep.store.folder import RunFolder
from raykeep.store.incidents import incident_paths, read_incidents
from raykeep.store.timings import SaveStats, first_step_began

_LEAST_REPLAY = 2.0  # seconds
_ASSUMED_GAP = 600.0  # a run is taken to have had a death this long before it began
_DEATHS_COUNTED = 3


def cost_of(save: SaveStats) -> float:
    """Return the seconds that a save took from training: all that held it up, and half the rest."""
    return save.seconds_to_begin + (save.seconds + save.held_seconds) / 2


def deaths_of(folder: RunFolder, name: str) -> list[float]:
    """Return when this actor or group has had to recover, after the death that is assumed."""
    times = [(first_step_began(folder) or time.time()) - _ASSUMED_GAP]
    with ignoring(OSError, RaykeepError):
        for each in read_incidents(incident_paths(folder)):
            group, _, rank = each.actor.rpartition("/")
            if each.ended_launch or each.actor == name or (group == name and rank.isdigit()):
                times.append(each.time)
    return times


def mean_gap(deaths: Sequence[float], now: float) -> float:
    """Estimate the seconds between deaths from the last few. It grows while none comes."""
    recent = deaths[-_DEATHS_COUNTED:]
    return (now - recent[0]) / len(recent)


def urgency(replay: float, since_save: float, cost: float, gap: float) -> float:
    """Return a number that reaches 1 when a save is due, and grows with the time since the last.

    This is Young's rule. A death comes at a random moment, and so costs half of the `replay` that
    an interval gathers: the sum is least when that loss in an interval equals the save's `cost`.
    """
    balance = (replay * since_save / max(2 * cost * gap, 1e-9)) ** 0.5
    return float(min(balance, replay / _LEAST_REPLAY))
