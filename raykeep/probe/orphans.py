"""Kills what a dead actor had started, such as a vLLM engine, which would keep its GPU.

Ray kills only the worker's process group, and only in newer releases.
"""

import os
import signal
from collections.abc import Mapping
from pathlib import Path

from raykeep.probe import processes
from raykeep.util.daemons import WORKER_VARIABLE
from raykeep.util.log import ignoring


def mark_descendants(worker_id: str) -> None:
    """Let whatever this worker starts be known as its own, however young it is at the death."""
    os.environ[WORKER_VARIABLE] = worker_id
    with ignoring(PermissionError):  # it leads a session, and so a group
        os.setpgid(0, 0)


def kill_orphans(pid: int, worker_id: str, last_seen: Mapping[int, int]) -> None:
    """Kill a dead worker's descendants. `last_seen` has their start times by pid, and its own.

    One may have left the process group, overwritten its environment with a title, or begun since
    the last look, so any of the three signs will do.
    """
    mark, born = f"{WORKER_VARIABLE}={worker_id}".encode(), last_seen.get(pid, 0)

    def is_an_orphan(other: int) -> bool:
        stat = processes.stat_of(other)
        if stat is None or stat.began < born or other in (pid, os.getpid()):
            return False
        if stat.group == pid or last_seen.get(other) == stat.began:
            return True
        with ignoring(OSError):
            return mark in Path(f"/proc/{other}/environ").read_bytes().split(b"\0")
        return False

    if orphans := list(filter(is_an_orphan, processes.all_pids())):
        (tree := processes.ProcessTree()).refresh()
        processes.send(signal.SIGKILL, *tree.with_descendants(*orphans))
