"""Reads a thread's activity from /proc, for the rule of stillness."""

from collections.abc import Sequence

from raykeep.probe import processes
from raykeep.rules.stillness import Activity, Stillness

_PLACES = 3  # a loop that polls shows no more, and real work soon does
_BYTES_A_TICK = 1 << 18
_BUSY_SHARE = 0.05  # of a core, which a spinning thread gets even on a crowded node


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
