"""Finds a driver that no longer runs, and a guarded job that has stalled."""

import time
from typing import NamedTuple

from raykeep import timeouts
from raykeep.diagnose.log_progress import Novelty
from raykeep.errors import RaykeepError
from raykeep.probe.processes import stat_of
from raykeep.rules.hangs import stopped_too_long
from raykeep.rules.stillness import Activity, Stillness
from raykeep.store.folder import DRIVER
from raykeep.store.pulse import read_pulse
from raykeep.store.supervision import Announcement
from raykeep.supervisor import checkpoints
from raykeep.supervisor.config import ResumeConfig
from raykeep.supervisor.job_processes import JobProcess, JobProcesses
from raykeep.supervisor.output import Output
from raykeep.util.log import ignoring

SAMPLE_SECONDS = 1.0
_MOST_READ = 16_000  # of a second's output


class Hung(NamedTuple):
    evidence: list[str]
    processes: list[JobProcess]
    actor: str | None = None
    stacks: str = ""


class DriverWatch:
    def __init__(self) -> None:
        self._timeouts = timeouts.current
        self._stopped, self._silent = Stillness(), Stillness()

    def check(self, run: Announcement | None, processes: JobProcesses) -> Hung | None:
        pid = None
        with ignoring(RaykeepError):
            pid = info.driver_pid if run and (info := run.folder.read_info()) else None
        member, stat = processes.members.get(pid or 0), stat_of(pid or 0)
        if run is None or member is None or stat is None:
            self._stopped, self._silent = Stillness(), Stillness()
            return None
        # A debugger's stop is "t", as is any stop of a process that is traced from here.
        is_stopped = stat.state == ("t" if member.traced else "T")
        stopped = self._stopped.add(Activity(pid) if is_stopped else None, SAMPLE_SECONDS)
        pulse = read_pulse(run.folder.watch(run.launch).driver_pulse)
        silent = self._silent.add(None if stat.state in "tT" else Activity(pulse), SAMPLE_SECONDS)
        evidence = stopped_too_long(stopped, self._timeouts)
        if pulse.usual is not None and silent >= pulse.usual:
            evidence = f"for {silent:.0f} s one of its threads has held the GIL"
        return Hung([evidence], [member], DRIVER) if evidence else None


class StallWatch:
    """Progress is output that is news, a write to a checkpoint, or a step of a raykeep run."""

    def __init__(self, limit: float, output: Output, resume: ResumeConfig | None) -> None:
        self._limit = limit
        self._output = output
        self._resume = resume
        self._novelty = Novelty()
        self._read = self._read_at_progress = output.count
        self._sampled_at = time.monotonic()
        self._stillness = Stillness()
        self._written = 0.0

    def check(self, run: Announcement | None, processes: JobProcesses) -> Hung | None:
        before, self._sampled_at = self._sampled_at, time.monotonic()
        tick = min(self._sampled_at - before, 2 * SAMPLE_SECONDS)  # or the job was suspended
        text, self._read = self._output.since(self._read, _MOST_READ)
        if self._novelty.has_news(text):
            self._read_at_progress = self._read
        seconds = self._stillness.add(Activity(self._read_at_progress), tick)
        if seconds >= self._limit and (written := self._last_written(run)) > self._written:
            self._written = written  # by the file server's clock, so it counts once at most
            seconds = self._stillness.seconds = min(max(time.time() - written, 0.0), seconds)
        if seconds < self._limit:
            return None
        said = "only repeated itself" if self._read > self._read_at_progress else "printed nothing"
        evidence = f"for {seconds:.0f} s it has {said}, and --stall is {self._limit:g} s"
        return Hung([evidence], list(processes.members.values()))

    def _last_written(self, run: Announcement | None) -> float:
        times = [checkpoints.last_written(self._resume.pattern) if self._resume else 0.0]
        with ignoring(OSError):
            times += [run.folder.mark.stat().st_mtime] if run else []
        return max(times)
