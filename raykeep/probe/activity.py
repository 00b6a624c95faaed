"""Tells a call that is getting nowhere from one that is slow, by its threads' activity."""

from collections.abc import Sequence
from typing import NamedTuple

from raykeep.probe import processes

# What Ray's own threads do in an idle worker, and libraries' housekeeping, is below these.
_CPU_SHARE, _CPU_SLACK = 0.03, 0.2
_WAKEUPS_A_SECOND, _WAKEUPS_SLACK = 0.5, 3
_BYTES = 1 << 20
_PLACES = 3  # a loop that polls shows no more, and real work soon does
_BUSY_SHARE = 0.05  # of a core, which a spinning thread gets even on a crowded node


class Activity(NamedTuple):
    call: str
    own_wakeups: int  # of the thread that runs the call
    waits_for_io: bool
    cpu_seconds: float
    wakeups: int  # of the user's other threads, and of child processes
    bytes_moved: int


def read_activity(
    call: str, tree_pids: Sequence[int], thread: int, helpers: Sequence[int]
) -> Activity:
    pid, *children = tree_pids
    threads = [*((pid, each) for each in helpers if each != thread), *((c, c) for c in children)]
    return Activity(
        call,
        processes.wakeups(pid, thread),
        processes.waits_for_io(pid, thread),
        sum(stat.cpu_seconds for stat in map(processes.stat_of, tree_pids) if stat),
        sum(processes.wakeups(*each) for each in threads),
        sum(map(processes.bytes_moved, tree_pids)),
    )


def is_still(then: Activity, now: Activity, seconds: float) -> bool:
    """Say whether the call's thread has not run, and nothing that it could wait for has worked."""
    return (
        (now.call, now.own_wakeups) == (then.call, then.own_wakeups)
        and not now.waits_for_io
        and abs(now.cpu_seconds - then.cpu_seconds) <= _CPU_SLACK + _CPU_SHARE * seconds
        and abs(now.wakeups - then.wakeups) <= _WAKEUPS_SLACK + _WAKEUPS_A_SECOND * seconds
        and abs(now.bytes_moved - then.bytes_moved) <= _BYTES
    )


class Stall:
    """Times a call that begins no collective, moves no data and stays at the same few lines.

    CUDA and NCCL spin while they wait, so a call that is stuck in them is never still.
    """

    def __init__(self) -> None:
        self.seconds, self.is_busy = 0.0, False
        self._progress: tuple[str, int | None] | None = None
        self._places: set[int | None] = set()
        self._bytes, self._cpu_at_start = 0, 0.0

    def add(
        self, now: Activity, collectives: int | None, place: int | None, cpu: float, tick: float
    ) -> None:
        """Take a sample. `place` stands for the thread's stack, and `cpu` is its own time."""
        self._places.add(place)
        moved, self._bytes = now.bytes_moved - self._bytes, now.bytes_moved
        progress = now.call, collectives
        if progress != self._progress or len(self._places) > _PLACES or moved > _BYTES / 4:
            self.seconds, self._cpu_at_start = 0.0, cpu
            self._progress, self._places = progress, {place}
        else:
            self.seconds += tick
        self.is_busy = cpu - self._cpu_at_start > _BUSY_SHARE * self.seconds
