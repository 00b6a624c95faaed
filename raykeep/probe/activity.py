"""Tells a call that is getting nowhere from one that is slow, by its threads' activity."""

from collections.abc import Sequence
from typing import NamedTuple

from raykeep.probe import processes

# What Ray's own threads do in an idle worker, and libraries' housekeeping, is below these.
_CPU_SHARE, _CPU_SLACK = 0.03, 0.2
_WAKEUPS_A_SECOND, _WAKEUPS_SLACK = 0.5, 3
_BYTES = 1 << 20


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
