"""Watches one start of a command for a launcher of several nodes, and for their rendezvous."""

import os
import time
from pathlib import Path

from raykeep.rules.placement import place_of_a_launcher
from raykeep.store import launching
from raykeep.store.launching import Launch
from raykeep.store.rounds import ACROSS_NODES, Place
from raykeep.supervisor.job_processes import JobProcesses
from raykeep.util.log import ignoring


class Rendezvous:
    """A launcher starts its ranks once every node is there. The hook tells of the ranks' own."""

    def __init__(self, launch: Launch | None) -> None:
        self._launch = launch
        self._places: dict[tuple[int, str], Place | None] = {}  # by each process and its command
        self._looked_at = time.monotonic()
        self._has_ranks = self._is_in_the_call = self._has_left_the_call = False
        self._is_training = False
        self.place: Place | None = None
        self.waited = 0.0  # seconds, for the other nodes

    @property
    def is_complete(self) -> bool:
        has_met = self._has_left_the_call or (self._has_ranks and not self._is_in_the_call)
        return has_met or self._is_training

    @property
    def spans_nodes(self) -> bool:
        """Whether a launcher or a process group has shown that the job has other nodes."""
        joins = launching.read_hooks(self._launch, "joins") if self._launch else {}
        return self.place is not None or ACROSS_NODES in joins.values()

    def look(self, processes: JobProcesses, *, is_training: bool) -> None:
        self._is_training |= is_training
        if self._has_left_the_call:
            return
        members = [each for each in processes.members.values() if not each.of_ray]
        keys = [(each.pid, each.command) for each in members]
        self._places = {k: self._places[k] if k in self._places else _place(k[0]) for k in keys}
        launcher = next(filter(None, self._places.values()), None)
        self.place = self.place or launcher
        self._has_ranks |= any(each.rank is not None for each in members)
        if self._launch is not None:
            self._is_in_the_call = bool(launching.read_hooks(self._launch, "waits"))
            self._has_left_the_call = bool(launching.read_hooks(self._launch, "joins"))
        before, self._looked_at = self._looked_at, time.monotonic()
        if not self.is_complete and (launcher or self._is_in_the_call):
            self.waited += self._looked_at - before


def _place(pid: int) -> Place | None:
    with ignoring(OSError):
        words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")
        return place_of_a_launcher(words, os.environ)
    return None
