"""Follows what one attempt of a launched command turns out to be: its level, and its drivers."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from raykeep import timeouts
from raykeep.diagnose.exits import Evidence
from raykeep.diagnose.jobs import ProcessExit
from raykeep.diagnose.log_progress import steps_done
from raykeep.errors import RaykeepError
from raykeep.fast_tier import client as fast_tier
from raykeep.probe.processes import is_running
from raykeep.rules.stillness import Activity, Stillness, longer, time_allowed
from raykeep.store import launching
from raykeep.store.folder import DRIVER, RunFolder
from raykeep.store.incidents import incident_paths, read_incidents
from raykeep.store.launching import Launch, TrainingRecord
from raykeep.store.mark import finished_steps
from raykeep.store.states import RunState
from raykeep.store.supervision import DEFAULT_GRACE, Announcement
from raykeep.supervisor.hangs import SAMPLE_SECONDS, Hung
from raykeep.supervisor.job_processes import JobProcesses
from raykeep.util import lock
from raykeep.util.log import ignoring

SECONDS_TO_SHOW = 30.0  # after which a command that has imported no trainer is given its level
_SECONDS_TO_IMPORT = 300.0  # in its place, once the command has imported transformers
_GRACE_TO_SAVE = 3600.0  # as a step and the trainer's own save seldom fit the usual grace


def shows_training(output: str) -> bool:
    """Say whether it reports a step by that word. A bare bar may be of the data's preparation."""
    return any(count and re.search(r"(?i)\bstep\b", line) for line, count in steps_done(output))


def why_no_trainer(launch: Launch) -> str:
    """Say why no integration has attached so far."""
    if lacking := launching.read_hooks(launch, "lacks"):
        return f"{[*lacking.values()][-1]} cannot import raykeep; install it there"
    if imported := launching.read_hooks(launch, "imports"):
        return f"it has imported {[*imported.values()][-1]}, but built none of its trainers there"
    return "raykeep's hook has seen no trainer that it knows in the command's Python processes"


class LaunchedJob:
    def __init__(self, launch: Launch, say: Callable[[str], None], *, has_flags: bool) -> None:
        """With `has_flags`, the user has said where the command's checkpoints are."""
        self.launch = launch
        self._say = say
        self._has_flags = has_flags
        self._is_overdue = False  # so that its level is said, though it has built no trainer
        self._began = time.monotonic()
        self._said = launching.read_level(launch.folder)
        self._stillness = Stillness()
        self.trainings: list[TrainingRecord] = []
        self.submission: launching.Submission | None = None
        self.driver_exit: ProcessExit | None = None  # of one that has ended before its training
        self.knows_the_status = True  # of that exit

    def begin(self) -> None:
        files = self.launch.own_files
        files.hooks.write_bytes(b"")
        for path in (files.ending, files.submission):
            path.unlink(missing_ok=True)

    @property
    def folders(self) -> list[RunFolder]:
        """Those in which a stop may be asked for, or is to be left."""
        kept = (each for each in self.trainings if each.level == launching.ACTORS)
        later = (each.folder_below(self.launch.folder) for each in kept if not each.is_finished)
        return [self.launch.folder, *later]

    @property
    def grace(self) -> float | None:
        """The seconds that a stop allows it, if its level decides that.

        At the level Steps the state after the last step is saved from the fast tier, whatever ends
        the job. Waiting for a step that will not end in time would only take from that save's time.
        """
        level = launching.read_level(self.launch.folder)
        if self.launch.has_own_grace or not (level and (self.trainings or self.submission)):
            return None
        if level.name == launching.STEPS:
            steps = (each.longest.get(launching.STEP, 0.0) for each in self.trainings[-1:])
            return 0.0 if max(steps, default=0.0) > DEFAULT_GRACE else DEFAULT_GRACE
        return _GRACE_TO_SAVE if level.name == launching.CHECKPOINTS else None

    @property
    def has_ranks(self) -> bool:
        """Whether its last training has ranks under a launcher, and no driver."""
        return any(each.has_ranks for each in self.trainings[-1:])

    @property
    def has_a_job_running(self) -> bool:
        """Whether a job that it has submitted has a supervisor."""
        jobs = launching.submitted_jobs(self.launch.folder) if self.submission else []
        return any(lock.is_held(each.supervisor_lock) for each in jobs)

    @property
    def reads_a_stop(self) -> bool:
        """Whether the job stops by itself at a request in the folder, and needs no signal."""
        own = (each for each in self.trainings if each.counts_its_steps)
        return self.has_a_job_running or any(not each.is_finished for each in own)

    def on_output(self, text: str) -> None:
        self._is_overdue = self._is_overdue or (not self.trainings and shows_training(text))

    def on_exit(self, command: ProcessExit, exits: Sequence[ProcessExit]) -> None:
        """A trainer that has failed before it was built might have had any level."""
        has_failed = bool(command.code or self.failed_start(exits))
        self._is_overdue |= not (has_failed and launching.read_hooks(self.launch, "imports"))

    def update(self, run: Announcement | None) -> None:
        """Read what the command has told, and say its level once that is known."""
        launch = self.launch
        with ignoring(OSError, RaykeepError):
            self.trainings = [e for e in launching.read_trainings(launch.folder) if e.is_of(launch)]
            self.submission = launching.read_submission(launch.supervisors_folder)
            if not self.trainings and not self.submission:
                self._judge_the_level(run)
        level = launching.read_level(launch.folder)
        if level and level.launch == launch.id and level != self._said and not self.submission:
            self._said = level
            self._say(f"raykeep: {level}")

    def _judge_the_level(self, run: Announcement | None) -> None:
        launch, said = self.launch, self._said
        known = said.name if said and said.launch == launch.id else None
        if run is not None and known != launching.ACTORS:
            reason = f"{launching.OF_A_SCRIPT}, with the run folder {run.path}"
            if launch.options:
                reason += f". It takes {', '.join(launch.options)} from that call alone"
            launching.write_level(launch, launching.ACTORS, reason)
        if run is not None or known is not None:
            return
        patience = _SECONDS_TO_IMPORT if launching.read_hooks(launch, "begins") else SECONDS_TO_SHOW
        has_waited = time.monotonic() - self._began > patience
        if self._has_flags:
            reason = "it was given --checkpoints, and only a trainer that raykeep knows gets more"
            launching.write_level(launch, launching.CHECKPOINTS, reason + self._of_unused_steps())
        elif self._is_overdue or (has_waited and not launching.read_hooks(launch, "imports")):
            reason = f"not Actors, as {why_no_trainer(launch)}"
            reason += ". Not Checkpoints, as it has no --checkpoints and --resume-with"
            launching.write_level(launch, launching.RESTARTS, reason + self._of_unused_steps())

    def _of_unused_steps(self) -> str:
        folder = self.launch.folder
        if folder.read_info() is None or not (steps := finished_steps(folder)):
            return ""
        return f". WARNING: at this level it does not go on from the {steps} steps in {folder.path}"

    def look_for_a_dead_driver(self, run: Announcement | None, processes: JobProcesses) -> None:
        """A script may go on after its driver's death, and a pipe hides that from its status."""
        failed = {each.pid: each for each in processes.exits if each.code}
        if any(each.pid in failed and not each.is_finished for each in self.trainings):
            self.update(run)  # it may have finished since it was read
        pids = [each.pid for each in self.trainings if not each.is_finished]
        if failed and run is not None and not self.trainings:
            with ignoring(RaykeepError):
                info = run.folder.read_info()
                pids += [info.driver_pid] if info and info.state != RunState.FINISHED else []
        for each in self.trainings:  # whose script saves the model after the training's end
            if each.has_ranks and (death := failed.get(each.pid)):
                is_in_its_exit = each.pid in launching.read_hooks(self.launch, "exits")
                self.driver_exit = None if is_in_its_exit and death.code < 0 else death
                return
        for pid in pids:
            if pid in failed:
                self.driver_exit = replace(failed[pid], name=DRIVER, rank=None)
            elif self.trainings and not processes.head.traced and not is_running(pid):
                self._note_an_unseen_exit(pid, processes)

    def _note_an_unseen_exit(self, pid: int, processes: JobProcesses) -> None:
        """Without ptrace, only a driver's parent learns its status."""
        records = launching.read_trainings(self.launch.folder)
        if pid != processes.head.pid and any(e.pid == pid and not e.is_finished for e in records):
            evidence, self.knows_the_status = Evidence(wait_status=1 << 8), False
            self.driver_exit = ProcessExit(time.time(), pid, DRIVER, None, evidence)

    def trains_in_the_background(
        self, command: ProcessExit, run: Announcement | None, processes: JobProcesses
    ) -> bool:
        """Say whether a script that has ended well has left its training behind, as with `&`."""
        if command.code or self.submission or self.failed_start(processes.exits):
            return False
        left = processes.members
        if self.trainings:
            return any(not each.is_finished and each.pid in left for each in self.trainings)
        if run is not None:
            return lock.is_held(run.folder.lock)
        if importing := launching.read_hooks(self.launch, "imports"):
            return any(pid in left for pid in importing)
        processes.discover()
        may_be_importing = any("python" in e.command and not e.of_ray for e in left.values())
        return may_be_importing and time.time() - command.time < SECONDS_TO_SHOW

    def failed_start(self, exits: Sequence[ProcessExit]) -> ProcessExit | None:
        """Return the failure of the last process that imported a trainer outside a training."""
        since = "exits" if self.trainings else None
        is_between = all(each.is_finished for each in self.trainings)
        pids = [*launching.read_hooks(self.launch, "imports", since)][-1:] if is_between else []
        return next((each for each in exits if each.pid in pids and each.code), None)

    def without_the_finished(self, exits: Sequence[ProcessExit]) -> list[ProcessExit]:
        """Leave out the driver of each finished training, and the processes that it has killed."""
        gone = {*launching.read_hooks(self.launch, "exits")}
        while more := {each.pid for each in exits if each.parent in gone} - gone:
            gone |= more
        return [each for each in exits if each.pid not in gone]

    def check(self, run: Announcement | None, processes: JobProcesses) -> Hung | None:
        """Find a hang at the levels Steps and Checkpoints, where no watchdog runs."""
        training = next((each for each in self.trainings if each.doing is not None), None)
        progress = Activity((training.number, training.step, training.doing)) if training else None
        seconds = self._stillness.add(progress, SAMPLE_SECONDS)
        if training is None or seconds < (least := timeouts.current.stalled):
            return None
        if (usual := training.longest.get(str(training.doing))) is None:
            least = longer(timeouts.current.working, 1)  # such as the first validation
        incidents = read_incidents(incident_paths(self.launch.supervisors_folder))
        tries = sum(each.cause == "hang" and each.step == training.step for each in incidents)
        if seconds < time_allowed(least, usual or 0.0, tries):
            return None
        before = "" if usual is None else f", and the longest before took {usual:.1f} s"
        evidence = f"{training.doing} has not ended in {seconds:.0f} s{before}"
        members = sorted(processes.members.values(), key=lambda each: each.pid != training.pid)
        return Hung([evidence], members)


def save_the_fast_tier(launch: Launch, say: Callable[[str], None]) -> None:
    """Write the steps that only the fast tier holds to the run folder, as the job has ended."""
    with ignoring(OSError, RaykeepError):
        trainings = launching.read_trainings(launch.folder)
        held = fast_tier.usage(launch.supervisors_folder)
        if held and held.files and any(each.level == launching.STEPS for each in trainings):
            command = sys.executable, "-m", "raykeep.launch.steps.durable"
            variables = os.environ | launch.environment()
            done = subprocess.run(command, env=variables, capture_output=True, text=True)
            if text := (done.stdout + done.stderr * bool(done.returncode)).strip():
                say(text)


def ray_address_files(pids: Iterable[int]) -> list[Path]:
    """Return the files that name a cluster which the command has begun with `ray start`.

    That cluster ends with the attempt, and a later `ray.init()` would try in vain to join it.
    """
    found = []
    for pid in pids:
        with ignoring(OSError, KeyError, IndexError):
            words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")
            if words[0].endswith("/gcs_server"):
                flags = dict(word.partition("=")[::2] for word in words)
                logs = Path(flags.get("--log_dir") or Path(flags["--stdout_filepath"]).parent)
                path = logs.parents[1] / "ray_current_cluster"
                if path.read_text().strip().endswith(f":{flags['--gcs_server_port']}"):
                    found.append(path)
    return found
