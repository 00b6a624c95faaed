"""Reads a thread's activity from /proc, for the rule of stillness."""

from collections import deque
from collections.abc import Iterable, Sequence

from raykeep.probe import processes
from raykeep.rules.stillness import Activity, Stillness

_PLACES = 3  # a loop that polls shows no more, and real work soon does
_BYTES_A_TICK = 1 << 18
_BUSY_SHARE = 0.05  # of a core, which a spinning thread gets even on a crowded node
_WORKING_SECONDS, _WORKING_BYTES = 0.08, 1 << 12  # in a tick. Answering a poll takes less
_BURST_SECONDS = 0.5
_WORKING_TICKS = 1 / 12
_BYTES_A_CALL = 1 << 13


def read_activity(
    work: object, tree_pids: Sequence[int], thread: int, helpers: Sequence[int]
) -> Activity:
    """Read a thread that does `work`, and what it could wait for: its `helpers` and children.

    Any wake-up of the thread itself is progress.
    """
    pid, *children = tree_pids
    threads = [*((pid, each) for each in helpers if each != thread), *((c, c) for c in children)]
    return Activity(
        (work, processes.wakeups(pid, thread)),
        sum(map(processes.cpu_seconds, tree_pids)),
        sum(processes.wakeups(*each) for each in threads),
        sum(map(processes.bytes_moved, tree_pids)),
    )


def totals_of(pids: Iterable[int]) -> dict[int, tuple[float, int]]:
    return {pid: (processes.cpu_seconds(pid), processes.bytes_moved(pid)) for pid in pids}


class Work:
    """Times for how long some processes or threads have left the cores and the disks `idle`.

    Work shows in several ticks within `seconds`, which a garbage collection does not.
    """

    def __init__(self, seconds: float) -> None:
        self.idle = Stillness()
        self._were_busy: deque[bool] = deque(maxlen=max(round(seconds), 3))
        self._cpu: deque[float] = deque(maxlen=3)  # a dear poll is neither a burst nor steady
        self._enough = max(round(seconds * _WORKING_TICKS), 2)
        self._last: dict[int, tuple[float, int]] = {}

    def add(
        self,
        totals: dict[int, tuple[float, int]],
        tick: float,
        *,
        seconds: float = 0.0,
        calls: int = 0,
        is_busy: bool = False,
    ) -> bool:
        """Take the CPU seconds and bytes of each by its id, and say whether data moves fast.

        `seconds` counts as CPU time does. raykeep's own records of the new `calls` do not count.
        """
        pairs = [(now, self._last[key]) for key, now in totals.items() if key in self._last]
        self._last = totals
        self._cpu.append(seconds + sum(max(now[0] - then[0], 0.0) for now, then in pairs))
        computes = self._cpu[-1] > _BURST_SECONDS or min(self._cpu) > _WORKING_SECONDS
        moved = sum(now[1] - then[1] for now, then in pairs) - calls * _BYTES_A_CALL
        self._were_busy.append(is_busy or moved > _WORKING_BYTES or computes)
        is_working = self._were_busy[-1] and sum(self._were_busy) >= self._enough
        self.idle.add(None if is_working else Activity(None), tick)
        return moved > _BYTES_A_TICK


class Stall:
    """Times a call that begins no collective, moves no data and stays at the same few lines.

    CUDA and NCCL spin while they wait, so a call that is stuck in them uses CPU all the same.
    """

    def __init__(self) -> None:
        self.stillness, self.is_busy = Stillness(), False
        self._places: set[int | None] = set()
        self._bytes, self._cpu_at_start = 0, 0.0

    def add(
        self, collectives: int | None, place: int | None, moved: int, cpu: float, tick: float
    ) -> None:
        """Take a sample. `place` stands for the thread's stack, and `cpu` is its own time."""
        self._places.add(place)
        is_working = len(self._places) > _PLACES or moved - self._bytes > _BYTES_A_TICK
        self._bytes = moved
        if not self.stillness.add(None if is_working else Activity(collectives), tick):
            self._places, self._cpu_at_start = {place}, cpu
        self.is_busy = cpu - self._cpu_at_start > _BUSY_SHARE * self.stillness.seconds
