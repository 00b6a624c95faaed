"""Runs the command once, until it and everything below it but the fast tier has ended."""

import math
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from raykeep.diagnose.exits import Evidence
from raykeep.diagnose.jobs import ProcessExit
from raykeep.diagnose.step_counts import StepCounts
from raykeep.errors import RaykeepError
from raykeep.fast_tier import client as fast_tier
from raykeep.history.postmortem import heartbeat
from raykeep.probe.processes import send, stat_of
from raykeep.store import documents
from raykeep.store.folder import DRIVER, JOB, RunFolder
from raykeep.store.supervision import (
    FOLDER_VARIABLE,
    GRACE_VARIABLE,
    RESTARTS_VARIABLE,
    Announcement,
    Progress,
    append_signal,
)
from raykeep.store.warnings import write_warning
from raykeep.supervisor import descendants, job_secrets, job_stacks, launched, senders, tracer
from raykeep.supervisor.attempt_result import CannotRun
from raykeep.supervisor.config import SupervisorConfig
from raykeep.supervisor.hangs import SAMPLE_SECONDS, DriverWatch, Hung, StallWatch
from raykeep.supervisor.job_processes import JobProcesses
from raykeep.supervisor.losses import Losses
from raykeep.supervisor.memory_curves import MemoryLog
from raykeep.supervisor.nodes import Nodes
from raykeep.supervisor.output import TAIL, Output
from raykeep.supervisor.progress import ProgressWatch
from raykeep.supervisor.stop_requests import HANDLED_SIGNALS, StopRequests
from raykeep.util import disk, lock
from raykeep.util.log import ignoring

_POLL_SECONDS = 0.2
_ECHO_SECONDS = 0.2  # in which a signal to every process reaches the command by itself
_ORPHAN_SECONDS = 5.0
_PROCESSES_SHOWN = 64
_MOST_READ = 16_000  # of a second's output
_MOST_READ_AT_THE_END = 256_000


def _holders() -> list[int]:
    """Return the holders of the job's fast tier, which are kept for the next attempt."""
    return [pid for pid in descendants.living() if fast_tier.is_holder(pid)]


def _is_a_shell(pid: int) -> bool:
    with ignoring(OSError):
        return Path(f"/proc/{pid}/exe").resolve().name.endswith("sh")
    return False


class Attempt:
    _processes: JobProcesses

    def __init__(
        self,
        config: SupervisorConfig,
        number: int,
        restarts_left: int,
        output: Output,
        requests: StopRequests,
        losses: Losses,
        nodes: Nodes,
    ) -> None:
        self._losses, self._nodes = losses, nodes
        self._ended_at: float | None = None  # for the sake of another node
        self._restarts_left = restarts_left
        self._config = config
        self._output = output
        self._requests = requests
        self._curves = MemoryLog(config.folder.memory_curves, number)
        self._progress = ProgressWatch(output)
        self._signalled_at: dict[int, float] = {}  # when each process was last asked to end
        self._is_cut_short = False  # the command was ended for its trainer's death
        self._discover_at = self._sample_at = 0.0
        self._commands_exit: ProcessExit | None = None
        self._exit: ProcessExit | None = None  # the same, once no training outlives the command
        self._node_used = 0
        self._watches: list[DriverWatch | StallWatch | launched.LaunchedJob] = [DriverWatch()]
        self.launched: launched.LaunchedJob | None = None
        if config.launch is not None:
            launch, has_flags = replace(config.launch, attempt=number), config.resume is not None
            self.launched = launched.LaunchedJob(launch, output.say, has_flags=has_flags)
            self._watches.append(self.launched)
        self._read = output.count
        if config.stall is not None:
            self._watches.append(StallWatch(config.stall, output, config.resume))
        self._secrets = job_secrets.Listener()
        self.announced: Announcement | None = None
        self.hang: Hung | None = None  # why the driver or the job was killed

    def run(
        self, command: Sequence[str], started: Callable[[int], None]
    ) -> tuple[ProcessExit, list[ProcessExit]]:
        """Return the command's exit, and the others'. Raises `CannotRun`, or another OSError."""
        config = self._config
        config.folder.announcement.unlink(missing_ok=True)
        if self.launched:
            self.launched.begin()
        with closing(self._secrets), self._output.channels() as (stdout, stderr):
            process = self._start(command, stdout, stderr)
            try:
                self._processes = JobProcesses(
                    process.pid, trace=config.trace, trace_all=config.guard
                )
                started(process.pid)
                if config.guard and self._processes.head.traced is False:
                    self._output.say(
                        "raykeep: ptrace is refused here, so the senders of signals that go "
                        "straight to the job's processes will not be known"
                    )
                while self._exit is None and not (self.launched and self.launched.driver_exit):
                    self._poll()
                stale = self._end_what_is_left()
            finally:
                if left := descendants.kill_all(but=_holders()):
                    self._output.say(f"raykeep: these processes outlive SIGKILL: {left}")
                process.returncode = 0  # it was reaped with the rest
            self._read_announcement()
        self._follow_the_steps(_MOST_READ_AT_THE_END)
        for path in stale:
            path.unlink(missing_ok=True)
        return self._exits()

    def _exits(self) -> tuple[ProcessExit, list[ProcessExit]]:
        own, job, exits = self._exit, self.launched, self._processes.exits
        if self._ended_at is not None:  # and those that were killed then say nothing
            failure, pid = Evidence(wait_status=1 << 8), self.command_pid
            own = ProcessExit(self._ended_at, pid, JOB, None, failure, is_the_command=True)
            return own, [each for each in exits if each.time < self._ended_at]
        if job is not None and (death := job.driver_exit) is not None:
            if not job.has_ranks:
                return death, []
            if own is None or not own.code or self._is_cut_short:
                return death, [e for e in exits if e is not death and e is not self._commands_exit]
        assert own is not None
        if job is not None and not own.code:
            own = job.failed_start(exits) or own
        others = [each for each in exits if each is not self._exit and each is not own]
        return own, job.without_the_finished(others) if job else others

    def _end_what_is_left(self) -> list[Path]:
        """Give it time to end by itself, and return the files that will then be stale."""
        if (job := self.launched) is None:
            self._end_orphans()
            return []
        if self._exit is not None:
            job.on_exit(self._exit, self._processes.exits)
        self._read_announcement()
        job.look_for_a_dead_driver(self.announced, self._processes)
        # A cluster that the command has started must last as long as the job that it has got.
        while job.has_a_job_running and time.monotonic() < self._requests.deadline:
            if not descendants.living(but=_holders()):
                break
            self._poll()
        stale = launched.ray_address_files(self._processes.members)
        if job.driver_exit is not None and job.has_ranks and not _is_a_shell(self.command_pid):
            deadline = time.monotonic() + _ORPHAN_SECONDS  # for the launcher to say who has died
            while self._commands_exit is None and time.monotonic() < deadline:
                self._let_run(0.02)
        if job.driver_exit is None:
            self._end_orphans()
        elif self._commands_exit is None:  # a script must not go on to what follows the training
            self._is_cut_short = True
            send(signal.SIGTERM, self._processes.head.pid)
            self._signalled_at[self._processes.head.pid] = began = time.monotonic()
            while self._commands_exit is None and time.monotonic() < began + _ORPHAN_SECONDS:
                self._poll()
            self._let_run(_ECHO_SECONDS)  # for a `tee` to pass on the driver's last words
        return stale

    def _start(self, command: Sequence[str], stdout: int, stderr: int) -> subprocess.Popen[bytes]:
        config = self._config

        def prepare() -> None:
            descendants.end_with_parent(signal.SIGTERM if config.guard else signal.SIGKILL)
            for number in HANDLED_SIGNALS - {signal.SIGHUP}:
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())

        ours = {
            job_secrets.VARIABLE: self._secrets.name,
            FOLDER_VARIABLE: str(config.folder.path),
            GRACE_VARIABLE: str(config.grace),
            RESTARTS_VARIABLE: str(self._restarts_left),
        }
        ours |= self.launched.launch.environment() if self.launched else {}
        ours |= self._nodes.begin(self.launched.launch if self.launched else None)
        # What a killed Python had buffered would be missing from the log.
        defaults = {"PYTHONUNBUFFERED": "1"}
        if config.stall is not None:  # for its stacks
            defaults["PYTHONFAULTHANDLER"] = "1"
        with ExitStack() as stack:
            stdin = subprocess.DEVNULL if os.isatty(0) else None
            if config.stdin is not None:
                stack.callback(os.close, stdin := os.memfd_create("stdin"))
                disk.write_all(stdin, config.stdin, 0)
            try:
                return subprocess.Popen(
                    command,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    env=defaults | os.environ | ours,
                    start_new_session=True,
                    preexec_fn=prepare,
                )
            except OSError as error:
                if error.filename != command[0]:  # it failed before the exec
                    raise
                raise CannotRun(error.errno, error.strerror) from error

    def _reap(self) -> None:
        for pid, status in tracer.exits(self._on_signal):
            self._processes.on_exit(pid, status)
            if pid == self._processes.head.pid and self._commands_exit is None:
                self._commands_exit = self._processes.exits[-1]
        if self._exit is None and (ended := self._commands_exit) is not None:
            self._read_announcement()
            job = self.launched if self._requests.deadline > time.monotonic() else None
            if not (job and job.trains_in_the_background(ended, self.announced, self._processes)):
                self._exit = ended

    def _poll(self) -> None:
        self._requests.wait(0.05 if self._requests.stop or self._exit else _POLL_SECONDS)
        self._reap()
        if self.launched and not self.launched.driver_exit:
            self.launched.look_for_a_dead_driver(self.announced, self._processes)
        if (now := time.monotonic()) >= self._discover_at:
            self._discover_at = now + _POLL_SECONDS / 2
            with ignoring(OSError):  # for want of memory or files; the next look may do
                self._processes.discover()
            self._read_announcement()
            folders = {self._config.folder, self._run_folder or self._config.folder}
            for folder in folders.union(self.launched.folders if self.launched else ()):
                self._requests.exchange(folder)
            is_training = (counts := self.counts) is None or counts.steps is not None
            if self._exit is None and self._nodes.must_end(self._processes, is_training):
                self._ended_at = self._ended_at or time.time()
                send(signal.SIGKILL, *descendants.living(but=_holders()))
            if self._losses.is_counting:
                self._follow_the_steps(_MOST_READ)
        if now >= self._sample_at:
            self._sample_at = now + SAMPLE_SECONDS - _POLL_SECONDS / 2
            self._output.follow_window()
            with ignoring(OSError, ValueError):  # a full disk costs a sample, and not the job
                if self.hang is None and self._exit is None:
                    self._end_a_hang()
                self._sample()
        if self._exit is None and now >= self._requests.deadline:
            send(signal.SIGKILL, *descendants.living(but=_holders()))
        elif self._exit is None and now >= self._requests.since + _ECHO_SECONDS:
            self._pass_the_stop_on()

    @property
    def command_pid(self) -> int:
        return self._processes.head.pid

    @property
    def counts(self) -> StepCounts | None:
        """The steps in the job's output, unless the job records its steps itself."""
        job = self.launched
        records = self.announced or (job and (job.trainings or job.submission))
        return self._progress.counts if self._config.guard and not records else None

    def _follow_the_steps(self, most: int) -> Progress | None:
        if not self._config.guard:
            return None
        progress = self._progress.update(TAIL if self._losses.awaits_a_step else most)
        if (counts := self.counts) is None:
            self._losses.leave_to_an_integration()
        else:
            self._losses.update(counts)
        return progress

    @property
    def _run_folder(self) -> RunFolder | None:
        return self.announced.folder if self.announced else None

    def _read_announcement(self) -> None:
        self._secrets.learn()
        with ignoring(OSError, RaykeepError):
            self.announced = documents.read(Announcement, self._config.folder.announcement)
        if (job := self.launched) is not None:
            job.update(self.announced)
            if (grace := job.grace) is not None:
                self._requests.grace = grace

    def _on_signal(self, pid: int, number: int, code: int, sender: int, uid: int) -> None:
        member, processes = self._processes.members.get(pid), self._processes
        is_ours = code <= 0 and sender in (pid, os.getpid())
        if member is None or is_ours or number not in (*HANDLED_SIGNALS, signal.SIGABRT):
            return
        name = member.name if self._config.guard else "the driver"
        received = senders.signal_from(number, code, sender, uid, name, pid)
        received = replace(
            received, from_the_job=received.pid is not None and processes.has(received.pid)
        )
        member.signals.append(received)
        if number not in (signal.SIGHUP, signal.SIGABRT):
            self._signalled_at[pid] = time.monotonic()
        if not self._config.guard and number in HANDLED_SIGNALS:
            self._requests.on_signal(received)
            return
        append_signal(self._config.folder, received)
        if not received.from_the_job and self._requests.stop is None:
            self._output.say(f"raykeep: {received}")

    def _is_first_signal(self, pid: int, since: float) -> bool:
        """Say whether it has yet to be signalled. A second signal may cut its clean-up short."""
        if is_first := self._signalled_at.get(pid, -math.inf) < since - 1.0:
            self._signalled_at[pid] = time.monotonic()
        return is_first

    def _pass_the_stop_on(self) -> None:
        head, number, run = self._processes.head.pid, self._requests.signal, self._run_folder
        if self._commands_exit or (self.launched and self.launched.reads_a_stop):
            return
        if not self._is_first_signal(head, self._requests.since):
            return
        with ignoring(OSError, RaykeepError):
            if run is not None and (lock.is_held(run.lock) or self._has_stopped(run)):
                return  # its driver reads the request
        # Ctrl-C goes to the group, as from a terminal. SIGTERM there would kill the data-loader
        # workers of a trainer that is trying to finish its batch.
        send(number, -head if number == signal.SIGINT else head)

    def _has_stopped(self, run: RunFolder) -> bool:
        """Say whether a quick driver has stopped as asked, and is about to exit."""
        info, stop = run.read_info(), self._requests.stop
        return info is not None and stop is not None and info.evidence == [stop.evidence]

    def _end_orphans(self) -> None:
        """End what outlives the command, such as the ranks of a killed launcher or shell."""
        requests, began = self._requests, time.monotonic()
        while self._config.guard and (left := descendants.living(but=_holders())):
            if time.monotonic() >= (
                requests.deadline if requests.stop else began + _ORPHAN_SECONDS
            ):
                return
            for pid in left:
                is_an_orphan = (stat := stat_of(pid)) and stat.parent == os.getpid()
                if is_an_orphan and self._is_first_signal(pid, min(began, requests.since)):
                    send(signal.SIGTERM, pid)
            self._poll()

    def _end_a_hang(self) -> None:
        found = (each.check(self.announced, self._processes) for each in self._watches)
        if (hung := next(filter(None, found), None)) is None:
            return
        self.hang = hung
        try:
            dumps = job_stacks.stacks_of(hung.processes, self._output, self._let_run)
            stacks = "\n\n".join(f"{name}:\n{dump}" for name, dump in dumps.items())
            where = job_stacks.summary({DRIVER: stacks} if hung.actor else dumps)
            self.hang = hung._replace(evidence=[*hung.evidence, *where], stacks=stacks)
        finally:
            for each in hung.processes:
                if each.pid in self._processes.members:
                    send(signal.SIGKILL, each.pid)

    def _let_run(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._requests.wait(0.02)
            self._reap()

    def _sample(self) -> None:
        held = fast_tier.usage(self._run_folder or self._config.folder)
        node, processes = fast_tier.memory_without(held, None), self._processes
        processes.sample(node)
        members = sorted(processes.members.values(), key=lambda each: -each.curve.size)
        # The driver itself looks after kept actors.
        for member in (each for each in members if not (each.of_ray and self.announced)):
            if text := member.curve.warning(node.room):
                text = f"{member.name} {text}"
                self._output.say(f"warning: {text}")
                write_warning(self._config.folder, 0, member.name, "creep", text, step=None)
        shown = [
            {"name": each.name, "pid": each.pid, "rank": each.rank, "memory": each.curve.size}
            for each in members[:_PROCESSES_SHOWN]
        ]
        rise, self._node_used = node.used - (self._node_used or node.used), node.used
        progress = self._follow_the_steps(_MOST_READ)
        if self.launched:
            text, self._read = self._output.since(self._read, _MOST_READ)
            self.launched.on_output(text)
        tier = held.as_reading() if held else None
        beat = replace(heartbeat(node, shown, rise), progress=progress, fast_tier=tier)
        documents.write(self._config.folder.heartbeat, beat, durable=False)
        self._curves.add(node.used, {each.pid: (each.name, each.curve.size) for each in members})
