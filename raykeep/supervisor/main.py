"""Supervises a command: takes the folder, restarts it until it ends for good, and records why."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from raykeep.diagnose.log_verdict import Finding
from raykeep.errors import RaykeepError
from raykeep.fast_tier import client as fast_tier
from raykeep.history import postmortem
from raykeep.history.request import read_request
from raykeep.redaction import known
from raykeep.store import documents
from raykeep.store.bad_nodes import read_avoided
from raykeep.store.folder import JOB, RunFolder
from raykeep.store.incidents import Incident, add_incident
from raykeep.store.lineage import RECOVERY
from raykeep.store.mark import finished_steps
from raykeep.store.states import Ending, IncidentOutcome, RunState
from raykeep.store.supervision import Announcement, Supervision, read_supervision
from raykeep.store.warnings import write_warning
from raykeep.supervisor import descendants, resuming
from raykeep.supervisor.attempt import Attempt
from raykeep.supervisor.attempt_result import (
    AttemptResult,
    of_a_hang,
    of_an_own_error,
    reason_to_give_up,
    result_of,
)
from raykeep.supervisor.config import SupervisorConfig
from raykeep.supervisor.output import Output
from raykeep.supervisor.stop_requests import StopRequests
from raykeep.util import lock
from raykeep.util.log import ignoring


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
        self._added: list[str] = []  # to the command, for it to resume
        self._last_step: int | None = None  # in the output of an earlier start of a guarded job

    def run(self, started: Callable[[], object]) -> int:
        descendants.adopt_orphans()
        with self._folder.writing():
            held = self._take_the_folder()
        started()
        code = self._supervise()
        if self._run is not None:  # any other holder ends when the lock is released
            fast_tier.end(self._run.folder)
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
        known.learn(command := list(config.command))
        self._record = Supervision(os.getpid(), command, config.guard, RunState.RUNNING, attempts)
        documents.write(folder.supervision, self._record)
        self._output = Output(folder.log)
        self._requests = StopRequests(folder, config.grace, self._front, self._output.say)
        for note in [*config.notes, *([f"last time, {death.report()}"] if death else [])]:
            self._output.say(note)
        if config.resume is not None:
            self._added, text = resuming.at_first_launch(config.resume, earlier)
            self._last_step = earlier.step if earlier and self._added else None
            if text:
                self._output.say(f"raykeep: {text}")
        return held

    def _update(self, **changes: Any) -> None:
        self._record = replace(self._record, **changes)
        with ignoring(OSError):
            documents.write(self._folder.supervision, self._record)

    def _supervise(self) -> int:
        config = self._config
        while True:
            number, left = self._record.attempt + 1, config.restarts - self._record.restarts
            attempt = Attempt(config, number, left, self._output, self._requests)
            self._update(attempt=number, command_pid=None)
            command = [*config.command, *self._added]
            try:
                own, others = attempt.run(command, lambda pid: self._update(command_pid=pid))
            except OSError as error:
                result, code = of_an_own_error(command[0], error)
                self._output.say(f"raykeep: {result.finding.evidence[0]}")
                return self._end(result, code)
            self._run, info = attempt.announced or self._run, None
            with ignoring(RaykeepError):
                info = attempt.announced.folder.read_info() if attempt.announced else None
            stop, tail = self._requests.stop, self._output.tail
            result = result_of(own, others, tail, stop, info, guard=config.guard)
            if attempt.hang is not None and stop is None:
                result = of_a_hang(attempt.hang, tail)
            code = own.code if own.code >= 0 else 128 - own.code
            run, has_failed = attempt.announced, result.state == RunState.FAILED
            if has_failed and run is not None and self._ended_to_start_again(run):
                continue
            if result.state == RunState.FINISHED and self._run is None:
                self._warn_if_it_did_nothing(tail)
            is_wanted = has_failed and result.finding.cause in (config.restart_on or ())
            has_ended = result.reported or result.state not in (RunState.DEAD, RunState.FAILED)
            if has_ended and not is_wanted:
                return self._end(result, code)
            if not self._after_death(result):
                return self._end(replace(result, state=RunState.FAILED, reported=True), code)

    def _warn_if_it_did_nothing(self, output: bytes) -> None:
        if text := resuming.did_nothing(output, self._last_step):
            self._output.say(f"warning: {text}")
            with ignoring(OSError):
                write_warning(self._folder, 0, JOB, "no_step", text, step=None)

    def _ended_to_start_again(self, run: Announcement) -> bool:
        """Say whether the launch has ended in order to have another, and may. It has said why."""
        folder, request = run.folder, None
        with ignoring(RaykeepError):  # the next launch says that it is damaged
            if (found := read_request(folder)) and found.launch == run.launch:
                request = found
        if request and request.by != RECOVERY:  # a divergence, which has a bound of its own
            self._steps_at_deaths.clear()
            self._output.say(f"raykeep: starting again, to roll back to step {request.step}")
            return True
        if read_avoided(folder).ended_launch == run.launch:
            return self._restarts(run, "move off a bad node")
        if request and (not finished_steps(folder) or request.snapshot(folder)):
            return self._restarts(run, "go back to a snapshot")
        return False

    def _restarts(self, run: Announcement, purpose: str) -> bool:
        """Count a restart, and say whether one is left."""
        self._steps_at_deaths.append(finished_steps(run.folder))
        restarts, budget = self._record.restarts, self._config.restarts
        if reason_to_give_up(restarts, budget, self._steps_at_deaths) is not None:
            return False
        self._update(restarts=restarts + 1)
        self._output.say(f"raykeep: restart {restarts + 1} of {budget}, to {purpose}")
        return True

    def _after_death(self, result: AttemptResult) -> bool:
        """Record the incident, and say whether to start the command again."""
        config, run = self._config, self._run
        if run is not None or not config.guard:
            with ignoring(RaykeepError):
                self._steps_at_deaths.append(finished_steps(run.folder if run else self._folder))
        reason = reason_to_give_up(self._record.restarts, config.restarts, self._steps_at_deaths)
        cause, incident = result.finding.cause, self._incident(result)
        if config.restart_on is not None and cause not in config.restart_on:
            reason = f"{cause} is not in --restart-on"
        elif config.restart_on is None and result.state == RunState.FAILED:
            reason = "another start would not help"
        if reason is not None:
            done = f"gave up: {reason}" if config.restarts or result.stacks else ""
            self._record_incident(
                replace(incident, outcome=IncidentOutcome.LOST, done=done), result.finding
            )
            return False
        self._update(restarts=self._record.restarts + 1)
        self._last_step = result.finding.step or self._last_step
        done = f"restart {self._record.restarts} of {config.restarts}"
        if config.resume is not None:
            self._added, text, lost = resuming.from_newest(config.resume)
            incident, done = replace(incident, seconds_lost=lost), f"{done}, {text}"
        self._record_incident(replace(incident, done=done), result.finding)
        return True

    def _incident(self, result: AttemptResult) -> Incident:
        finding, death, run = result.finding, result.death, self._run
        folder = run.folder if run else self._folder
        name = finding.actor or (JOB if finding.rank is None else f"rank {finding.rank}")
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
            stacks=result.stacks,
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
