"""Samples a node's Ray workers that raykeep does not keep, whose work a step may be waiting for."""

from collections.abc import Collection
from pathlib import Path

from raykeep.probe import processes
from raykeep.probe.activity import Work, totals_of
from raykeep.store.nodes import PlainWorker
from raykeep.util.log import ignoring

_NOT_AT_WORK = b"ray::IDLE", b"ray::DashboardAgent", b"ray::RuntimeEnvAgent"


class PlainWorkers:
    def __init__(self, raylet: int) -> None:
        self._raylet = raylet
        self._work: dict[int, Work] = {}  # by pid

    def sample(
        self, tree: processes.ProcessTree, kept: Collection[int], tick: float, window: float
    ) -> list[PlainWorker]:
        """Take a sample of each but the `kept`. `window` has the seconds for a `Work`."""
        pids = (pid for pid in tree.with_descendants(self._raylet) if pid not in kept)
        names = {pid: name for pid in pids if (name := _task_or_actor(pid))}
        self._work = {pid: self._work.get(pid) or Work(window) for pid in names}
        for pid, work in self._work.items():
            work.add(totals_of(tree.with_descendants(pid)), tick)
        return [PlainWorker(pid, names[pid], work.idle.seconds) for pid, work in self._work.items()]


def _task_or_actor(pid: int) -> str | None:
    """Return what Ray has named the worker after: a task, an actor's class, or its method."""
    with ignoring(OSError):
        title = Path(f"/proc/{pid}/cmdline").read_bytes().partition(b"\0")[0].strip()
        if title.startswith(b"ray::") and not title.startswith(_NOT_AT_WORK):
            return title.removeprefix(b"ray::").decode(errors="replace")
    return None
