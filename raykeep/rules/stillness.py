"""Says for how long something has shown no activity, and how long is too long.

Every detector of hangs takes a reading at each of its ticks, gives it to a `Stillness`, and acts
when that reaches a limit. Detectors differ only in what they read. Time is the sum of the ticks and
never the clock's, so a job that is suspended whole has not been still meanwhile.
"""

from collections.abc import Hashable
from typing import NamedTuple

# What Ray's own threads do in an idle worker, and libraries' housekeeping, is below these.
_CPU_SHARE, _CPU_SLACK = 0.03, 0.2
_WAKEUPS_A_SECOND, _WAKEUPS_SLACK = 0.5, 3
_BYTES = 1 << 20

_RECENT_CALLS = 256
_TIMES_USUAL = 20.0
_FACTOR_PER_RETRY = 4  # in case it was only waiting, for something that cannot be seen


class Activity(NamedTuple):
    """One reading. Any change of `progress` is activity, and so is more than noise in a total."""

    progress: object
    cpu_seconds: float = 0.0
    wakeups: int = 0
    bytes_moved: int = 0


class Stillness:
    """Counts the `seconds` since the last activity. Up to `cpu_share` of a core is noise."""

    def __init__(self, cpu_share: float = _CPU_SHARE) -> None:
        self.seconds = 0.0
        self._cpu_share = cpu_share
        self._since: Activity | None = None

    def add(self, now: Activity | None, tick: float) -> float:
        """Take a reading, `tick` seconds after the last, and return `seconds`.

        Give None for something that has a good reason to wait, which starts the count again.
        """
        then, seconds = self._since, self.seconds + tick
        if (
            then is not None
            and now is not None
            and now.progress == then.progress
            and abs(now.cpu_seconds - then.cpu_seconds) <= _CPU_SLACK + self._cpu_share * seconds
            and abs(now.wakeups - then.wakeups) <= _WAKEUPS_SLACK + _WAKEUPS_A_SECOND * seconds
            and abs(now.bytes_moved - then.bytes_moved) <= _BYTES
        ):
            self.seconds = seconds
        else:
            self._since, self.seconds = now, 0.0
        return self.seconds


def time_allowed(least: float, usual: float, tries: int = 0) -> float:
    """Return the seconds of stillness that make a hang of work that has taken `usual` before.

    `tries` counts the times that the same work has already been ended as a hang.
    """
    return longer(max(least, _TIMES_USUAL * usual), tries)


def longer(seconds: float, tries: int) -> float:
    """Return what is allowed in place of `seconds`, after that many verdicts of a hang."""
    return float(seconds * _FACTOR_PER_RETRY**tries)


class NewCalls:
    """Tells a call that is progress from a poll, which repeats a recent call's arguments."""

    def __init__(self) -> None:
        self._recent: dict[int, None] = {}

    def is_new(self, method: str, arguments: Hashable | None) -> bool:
        """Note a call. Give None for arguments that cannot be compared, which count as new."""
        if arguments is None:
            return True
        is_new = self._recent.pop(key := hash((method, arguments)), True) is not None
        self._recent[key] = None
        if len(self._recent) > _RECENT_CALLS:
            del self._recent[next(iter(self._recent))]
        return is_new
