"""Weighs what a save costs against the replay that it spares, at the run's own rate of deaths."""

import bisect
import time
from pathlib import Path

from raykeep.errors import RaykeepError
from raykeep.store.folder import RunFolder
from raykeep.store.incidents import incident_paths, read_incidents
from raykeep.store.timings import SaveStats, first_step_began
from raykeep.util.log import ignoring

_LEAST_REPLAY = 2.0  # seconds
_ASSUMED_GAP = 1200.0  # seconds, at the start of a run that has had no death
_DEATHS_COUNTED = 4
_HIDDEN = 20


def cost_of(save: SaveStats) -> float:
    """Return the seconds that a save took from training: all that held it up, and half the rest."""
    return save.seconds_to_begin + (save.seconds + save.held_seconds) / 2


def is_hidden(saves: list[SaveStats], replay: float) -> bool:
    """Say whether saves like these hold training up for little beside the `replay` they spare."""
    held = max((each.seconds_to_begin + each.held_seconds for each in saves[-2:]), default=0.0)
    return replay >= max(_LEAST_REPLAY, _HIDDEN * held)


class Deaths:
    """The run's deaths, from its incidents, and which of them made the actor `name` replay."""

    def __init__(self, folder: RunFolder, name: str) -> None:
        self._folder = folder
        self._name = name
        self._began = first_step_began(folder) or time.time()
        self._read: set[Path] = set()
        self._times: list[float] = []
        self._own = self._of_the_job = 0
        self.refresh()

    def refresh(self) -> None:
        with ignoring(OSError, RaykeepError):
            new = [path for path in incident_paths(self._folder) if path not in self._read]
            self._read.update(new)
            for each in read_incidents(new):
                group, _, rank = each.actor.rpartition("/")
                is_own = each.actor == self._name or (group == self._name and rank.isdigit())
                self._own += is_own and not each.ended_launch
                self._of_the_job += each.ended_launch
                bisect.insort(self._times, each.time)

    def mean_gap(self, now: float, *, has_copies: bool = False) -> float:
        """Estimate the seconds between this actor's deaths. It grows while none comes.

        The last few deaths of any actor give the run's rate, and all of them this one's share.
        With copies in the fast tier, only a death of the whole job may need a checkpoint.
        """
        if not (times := self._times):
            return _ASSUMED_GAP + now - self._began
        count = min(len(times), _DEATHS_COUNTED)
        since = times[-count - 1] if len(times) > count else min(self._began, times[0])
        own = self._of_the_job + (0 if has_copies else self._own)
        return max(now - since, 0.0) / count * (len(times) + 1) / (own + 1)


def urgency(replay: float, since_save: float, cost: float, gap: float) -> float:
    """Return a number that reaches 1 when a save is due, and grows with the time since the last.

    This is Young's rule. A death comes at a random moment, and so costs half of the `replay` that
    an interval gathers: the sum is least when that loss in an interval equals the save's `cost`.
    """
    balance = (replay * since_save / max(2 * cost * gap, 1e-9)) ** 0.5
    return float(min(balance, replay / _LEAST_REPLAY))
