"""Tracks the processes of one attempt: who they are, and how each ended."""

import os
import re
import signal
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from raykeep.diagnose.exits import Evidence
from raykeep.diagnose.jobs import ProcessExit
from raykeep.fast_tier.client import is_holder
from raykeep.probe.kernel_evidence import KernelEvidence
from raykeep.probe.processes import ProcessTree, stat_of
from raykeep.store.supervision import SignalRecord
from raykeep.supervisor import tracer
from raykeep.supervisor.memory_curves import MemoryCurve
from raykeep.supervisor.senders import command_of
from raykeep.util import memory
from raykeep.util.log import ignoring

_RANK_VARIABLES = b"RANK", b"OMPI_COMM_WORLD_RANK", b"PMI_RANK", b"LOCAL_RANK", b"SLURM_PROCID"
_RAYS = "raylet", "gcs_server"
_SHELLS = "sh", "bash", "dash", "zsh"
_YOUTH = 3.0  # seconds in which a forked process may still become another program


@dataclass
class JobProcess:
    pid: int
    parent: "JobProcess | None"
    born: float = field(default_factory=time.monotonic)
    command: str = ""
    variables: dict[bytes, int] = field(default_factory=dict)
    # Ray's processes come and go, and its dashboard needs to trace them itself.
    of_ray: bool = False
    is_awaited: bool = False  # by a shell, which has started it in the foreground
    traced: bool | None = None
    signals: deque[SignalRecord] = field(default_factory=lambda: deque(maxlen=8))
    curve: MemoryCurve = field(default_factory=MemoryCurve)

    @property
    def rank(self) -> int | None:
        """Its rank, unless it only inherits its parent's, as a data-loader worker does."""
        inherited = self.parent.variables if self.parent else self.variables
        return next((n for k, n in self.variables.items() if inherited.get(k) != n), None)

    @property
    def name(self) -> str:
        if self.rank is not None:
            return f"rank {self.rank}"
        if self.parent is not None and self.parent.rank is not None:
            return f"process {self.pid} of rank {self.parent.rank}"
        words = [word.rpartition("/")[2] for word in self.command.split()[:3]]
        return f"process {self.pid} ({' '.join(words)[:60]})"

    @property
    def program(self) -> str:
        return self.command.partition(" ")[0].rpartition("/")[2]

    def identify(self) -> None:
        self.command = command_of(self.pid) or self.command
        self.of_ray = self.program in _RAYS or (self.parent is not None and self.parent.of_ray)
        if self.parent is not None and self.parent.program in _SHELLS:
            self.is_awaited = not _is_in_the_background(self.pid)
        with ignoring(OSError):
            if environment := Path(f"/proc/{self.pid}/environ").read_bytes():
                found = dict(entry.partition(b"=")[::2] for entry in environment.split(b"\0"))
                values = {name: found.get(name, b"") for name in _RANK_VARIABLES}
                self.variables = {name: int(v) for name, v in values.items() if v.isdigit()}


def _is_in_the_background(pid: int) -> bool:
    """Tell by SIGQUIT, which a script's shell has its `&` commands ignore."""
    with ignoring(OSError):
        if ignored := re.search(r"SigIgn:\s*(\w+)", Path(f"/proc/{pid}/status").read_text()):
            return bool(int(ignored[1], 16) >> (signal.SIGQUIT - 1) & 1)
    return True


class JobProcesses:
    def __init__(self, command_pid: int, *, trace: bool, trace_all: bool) -> None:
        self._trace, self._trace_all = trace, trace_all
        self._tree, self._kernel = ProcessTree(), KernelEvidence()
        self.members: dict[int, JobProcess] = {}
        self.exits: deque[ProcessExit] = deque(maxlen=2000)
        self.head = self._admit(command_pid, None, trace)

    def _admit(self, pid: int, parent: JobProcess | None, trace: bool) -> JobProcess:
        for earlier in [each for each in self.exits if each.pid == pid]:  # as ids are used again
            self.exits.remove(earlier)
        member = self.members[pid] = JobProcess(pid, parent)
        member.identify()
        if trace and not member.of_ray:
            member.traced = tracer.attach(pid)
        return member

    def has(self, pid: int) -> bool:
        """Say whether a process is the job's, even one too young to have been discovered."""
        while pid > 1 and pid not in self.members and (stat := stat_of(pid)):
            pid = stat.parent
        return pid in self.members

    def discover(self) -> None:
        self._tree.refresh()
        for member in self.members.values():
            if time.monotonic() - member.born < _YOUTH:
                member.identify()
        for pid in self._tree.with_descendants(os.getpid(), *self.members)[1:]:
            is_new = pid not in self.members and not is_holder(pid)  # whose end is no job's death
            if is_new and (stat := stat_of(pid)) and stat.state != "Z":
                self._admit(pid, self.members.get(stat.parent), self._trace and self._trace_all)
        # The end of a traced one is reported.
        for pid in [p for p, m in self.members.items() if not m.traced and p not in self._tree]:
            del self.members[pid]

    def sample(self, node: memory.NodeMemory) -> None:
        self._kernel.sample(node.limit)
        now = time.time()
        for member in self.members.values():
            if size := memory.anonymous(member.pid):
                member.curve.add(now, size, node.used)

    def on_exit(self, pid: int, wait_status: int) -> None:
        member = self.members.pop(pid, None)
        if member is None or member.of_ray:
            return
        evidence = Evidence(wait_status=wait_status)
        if wait_status:
            seen, curve = self._kernel.evidence_for(pid), list(member.curve.recent)
            evidence = Evidence(wait_status=wait_status, memory_curve=curve, **seen)
        if wait_status or member.signals or member is self.head:
            outside = [each for each in member.signals if not each.from_the_job]
            self.exits.append(
                ProcessExit(
                    time.time(),
                    pid,
                    member.name,
                    member.rank,
                    evidence,
                    ended_by_the_job=bool(member.signals) and not outside,
                    signal=(outside[-1].time, outside[-1].name, str(outside[-1]))
                    if outside
                    else None,
                    growth=member.curve.growth(),
                    is_the_command=member is self.head,
                    parent=member.parent.pid if member.parent else None,
                    is_awaited=member.is_awaited,
                )
            )
