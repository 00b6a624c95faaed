"""Supervises a command: takes the folder, restarts it until it ends for good, and records why."""

import os
import shlex
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from raykeep import lock
from raykeep.diagnose.log_verdict import Finding
from raykeep.errors import RaykeepError
from raykeep.log import ignoring
from raykeep.redaction import without_credentials
from raykeep.store import documents, snapshots
from raykeep.store.folder import DRIVER, RunFolder
from raykeep.store.incidents import Incident, add_incident
from raykeep.store.lineage import Rollback
from raykeep.store.mark import finished_steps
from raykeep.store.states import Ending, IncidentOutcome, RunState
from raykeep.store.supervision import Announcement, Supervision, read_supervision
from raykeep.supervisor import checkpoints, descendants, postmortem
from raykeep.supervisor.attempt import Attempt
from raykeep.supervisor.attempt_result import AttemptResult, reason_to_give_up, result_of
from raykeep.supervisor.config import SupervisorConfig
from raykeep.supervisor.output import Output
from raykeep.supervisor.stop_requests import StopRequests

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as in a shell


class Supervisor:
    _output: Output
    _requests: StopRequests
    _record: Supervision

    def __init__(self, config: SupervisorConfig, front: int) -> None:
        self._config = config
        self._folder = config.folder
        self._front = front
        self._run: Announcement | None = None  # the last that the command has taken
        self._steps_at_deaths: list[int] = []

    def run(self, started: Callable[[], object]) -> int:
        descendants.adopt_orphans()
        try:
            held = self._take_the_folder()
        except OSError as error:
            raise self._folder.unwritable(error) from error
        started()
        code = self._supervise()
        held.release()
        received = self._requests.count
        while not self._output.is_delivered and self._requests.count == received:
            self._requests.wait(0.01)
        return code

    def _take_the_folder(self) -> lock.Lock:
        config, folder = self._config, self._folder
        folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not folder.supervisor_lock.exists():
            for path in (folder.log, folder.supervision):
                if path.exists():
                    raise RaykeepError(f"{path} is not raykeep's; choose another folder")
        if lock.is_held(folder.lock) and (info := folder.read_info()):
            raise folder.in_use(info.driver_pid)
        folder.supervisor.mkdir(mode=0o700, exist_ok=True)
        held = lock.acquire(folder.supervisor_lock, timeout=1.0)
        earlier = read_supervision(folder)
        if held is None or (driving := lock.acquire(folder.lock, timeout=1.0)) is None:
            raise folder.in_use(earlier.pid if earlier else None)
        death = postmortem.record_silent_end(folder, supervisor_is_gone=True)
        driving.release()
        folder.heartbeat.unlink(missing_ok=True)
        attempts = earlier.attempt if earlier else 0
        command = [without_credentials(word) for word in config.command]
        self._record = Supervision(os.getpid(), command, config.guard, RunState.RUNNING, attempts)
        documents.write(folder.supervision, self._record)
        self._output = Output(folder.log)
        self._requests = StopRequests(folder, config.grace, self._front, self._output.say)
        for note in [*config.notes, *([f"last time, {death.report()}"] if death else [])]:
            self._output.say(note)
        return held

    def _update(self, **changes: Any) -> None:
        self._record = replace(self._record, **changes)
        with ignoring(OSError):
            documents.write(self._folder.supervision, self._record)

    def _supervise(self) -> int:
        config, command = self._config, list(self._config.command)
        while True:
            attempt = Attempt(config, self._record.attempt + 1, self._output, self._requests)
            self._update(attempt=self._record.attempt + 1, command_pid=None)
            try:
                own, others = attempt.run(command, lambda pid: self._update(command_pid=pid))
            except OSError as error:
                text = f"cannot run {command[0]}: {error.strerror}"
                self._output.say(f"raykeep: {text}")
                code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
                return self._end(
                    AttemptResult(RunState.FAILED, Finding("exit", [text]), reported=True), code
                )
            self._run, info = attempt.announced or self._run, None
            with ignoring(RaykeepError):
                info = attempt.announced.folder.read_info() if attempt.announced else None
            stop, tail = self._requests.stop, self._output.tail
            result = result_of(own, others, tail, stop, info, guard=config.guard)
            if attempt.hang is not None and result.state == RunState.DEAD:
                result = replace(result, finding=Finding("hang", [attempt.hang], actor=DRIVER))
            code = own.code if own.code >= 0 else 128 - own.code
            has_failed = result.state == RunState.FAILED
            if has_failed and (
                self._rolls_back(attempt.announced) or self._goes_back(attempt.announced)
            ):
                continue
            if result.reported or result.state not in (RunState.DEAD, RunState.FAILED):
                return self._end(result, code)
            if (again := self._after_death(result)) is None:
                return self._end(replace(result, state=RunState.FAILED, reported=True), code)
            command = again

    def _rolls_back(self, run: Announcement | None) -> bool:
        """Say whether the launch has ended for a divergence, which has a bound of its own."""
        request = None
        with ignoring(RaykeepError):  # the next launch says that it is damaged
            request = documents.read(Rollback, run.folder.rollback) if run else None
        if run is None or request is None or request.launch != run.launch:
            return False
        self._steps_at_deaths.clear()
        self._output.say(f"raykeep: starting again, to roll back to step {request.step}")
        return True

    def _goes_back(self, run: Announcement | None) -> bool:
        """Count a restart if the launch has ended to go back to a snapshot. It has said why."""
        request = snapshots.read_fallback(run.folder) if run else None
        if run is None or request is None or request.launch != run.launch:
            return False
        steps = finished_steps(run.folder)
        if steps and snapshots.newest_before(run.folder, request.before) is None:
            return False
        self._steps_at_deaths.append(steps)
        restarts, budget = self._record.restarts, self._config.restarts
        if reason_to_give_up(restarts, budget, self._steps_at_deaths) is not None:
            return False
        self._update(restarts=restarts + 1)
        self._output.say(f"raykeep: restart {restarts + 1} of {budget}, to go back to a snapshot")
        return True

    def _after_death(self, result: AttemptResult) -> list[str] | None:
        """Record the incident, and return the command to run next, if any."""
        config, run = self._config, self._run
        if run is not None or not config.guard:
            with ignoring(RaykeepError):
                self._steps_at_deaths.append(finished_steps(run.folder if run else self._folder))
        reason = reason_to_give_up(self._record.restarts, config.restarts, self._steps_at_deaths)
        if result.state == RunState.FAILED:
            reason = "another start would not help"
        incident, command = self._incident(result), list(config.command)
        if reason is not None:
            done = f"gave up: {reason}" if config.restarts else ""
            self._record_incident(
                replace(incident, outcome=IncidentOutcome.LOST, done=done), result.finding
            )
            return None
        self._update(restarts=self._record.restarts + 1)
        done = f"restart {self._record.restarts} of {config.restarts}"
        if config.resume is not None:
            newest, passed_over = checkpoints.newest_finished(config.resume.pattern)
            added = [w.replace("{}", str(newest.path)) for w in config.resume.arguments if newest]
            done += f", with {shlex.join(added)}" if newest else ", with no finished checkpoint"
            done += "".join(f"; passed over {each}" for each in passed_over[:3])
            lost = round(max(time.time() - newest.time, 0.0), 3) if newest else 0.0
            incident, command = replace(incident, seconds_lost=lost), command + added
        self._record_incident(replace(incident, done=done), result.finding)
        return command

    def _incident(self, result: AttemptResult) -> Incident:
        finding, death, run = result.finding, result.death, self._run
        folder = run.folder if run else self._folder
        name = finding.actor or ("the job" if finding.rank is None else f"rank {finding.rank}")
        # A driver that died before it took the folder has no launch.
        launch = run.launch if run else self._record.attempt * self._config.guard
        pid, when = (death.pid, death.time) if death else (None, time.time())
        incident = postmortem.incident_of(folder, name, launch, pid, finding, when)
        return replace(
            incident,
            step=incident.step if run or not self._config.guard else finding.step,
            doing=finding.doing or "",
            wait_status=death.evidence.wait_status if death else None,
            memory_curve=[list(row) for row in death.evidence.memory_curve] if death else [],
            stderr=self._output.tail[-16_000:].decode(errors="replace"),
        )

    def _record_incident(self, incident: Incident, finding: Finding) -> None:
        self._output.say(incident.report())
        folders: dict[RunFolder, Incident] = {self._folder: incident}
        if (
            self._config.guard and incident.outcome == IncidentOutcome.RECOVERING
        ):  # no driver will close it
            folders[self._folder] = replace(incident, outcome=IncidentOutcome.RESTARTED)
        if self._run is not None:
            folders[self._run.folder] = incident
            self._amend(_ending(RunState.DEAD, finding))
        for folder, each in folders.items():
            with ignoring(OSError):
                add_incident(folder, each)

    def _amend(self, ending: Ending) -> None:
        assert self._run is not None
        with ignoring(OSError, RaykeepError):
            postmortem.amend_ending(self._run.folder, self._run.launch, ending)

    def _end(self, result: AttemptResult, code: int) -> int:
        """Record how the job has ended for good, and return the exit status."""
        config, state, finding, run = self._config, result.state, result.finding, self._run
        ending = _ending(state, finding)
        with ignoring(OSError, RaykeepError):
            left = run.folder.read_info() if run else None
            if (
                left
                and left.state not in (RunState.FINISHED, RunState.FAILED)
                and state != RunState.FINISHED
            ):
                self._amend(ending)
        code = code if config.guard else state.exit_code
        self._record = ending.applied_to(self._record)
        self._update(exit_status=code, rank=finding.rank, step=finding.step)
        for folder in (self._folder, *([run.folder] if run else [])):
            with ignoring(OSError):
                folder.stop.unlink(missing_ok=True)
        if config.guard:
            why = f": {finding.summary} ({finding.cause})" * (finding.cause != "none")
            lines = [f"raykeep: the job {state} with exit status {code}{why}"]
            if state == RunState.STOPPED:
                lines.append(f"  evidence  {'; '.join(finding.evidence)}")
            self._output.say("\n".join(lines))
        elif state == RunState.STOPPED:
            steps = finished_steps(self._folder)
            self._output.say(f"raykeep: stopped after step {steps}; the same command goes on")
        return code


def _ending(state: RunState, finding: Finding) -> Ending:
    return Ending(state, finding.cause, finding.evidence, finding.actor)
