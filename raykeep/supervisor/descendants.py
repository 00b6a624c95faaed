"""Keeps every process of the job below this one, so that none can be left behind."""

import ctypes
import os
import signal
import time
from collections.abc import Collection

from raykeep.probe.processes import ProcessTree, send, stat_of
from raykeep.supervisor import tracer

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_TIMEOUT = 10.0  # a process in a driver call or on a dead mount may never end


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def end_with_parent(number: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number), 0, 0, 0)


def living(but: Collection[int] = ()) -> list[int]:
    """Return the living descendants, apart from those in `but` and their own."""
    (tree := ProcessTree()).refresh()
    pids = set(tree.with_descendants(os.getpid())[1:]).difference(tree.with_descendants(*but))
    # A process whose main thread is a zombie may have others that are still ending.
    stats = {pid: stat_of(pid) for pid in pids}
    return [pid for pid, stat in stats.items() if stat and (stat.state != "Z" or stat.threads > 1)]


def kill_all(but: Collection[int] = ()) -> list[int]:
    """Kill every descendant, and return those that would not end."""
    deadline = time.monotonic() + _TIMEOUT
    while True:
        left = living(but)
        send(signal.SIGKILL, *left)
        for _ in tracer.exits(lambda *_: None):
            pass
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(0.02)
