"""Supervises a command: takes the folder, restarts it until it ends for good, and records why."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from raykeep import timeouts
from raykeep.diagnose.causes import MAY_PASS
from raykeep.diagnose.jobs import WORTH_A_RETRY
from raykeep.diagnose.log_verdict import Finding
from raykeep.diagnose.step_counts import StepCounts
from raykeep.errors import RaykeepError
from raykeep.fast_tier import client as fast_tier
from raykeep.history import postmortem
from raykeep.history.request import read_request
from raykeep.redaction import known
from raykeep.rules import restart_policy
from raykeep.store import documents
from raykeep.store.bad_nodes import read_avoided
from raykeep.store.folder import JOB, RunFolder
from raykeep.store.incidents import Incident, add_incident, incident_paths, read_incidents
from raykeep.store.lineage import RECOVERY
from raykeep.store.mark import finished_steps
from raykeep.store.states import Ending, IncidentOutcome, RunState
from raykeep.store.supervision import Announcement, Supervision, read_supervision
from raykeep.store.warnings import write_warning
from raykeep.supervisor import checkpoints, descendants, resuming
from raykeep.supervisor.attempt import Attempt
from raykeep.supervisor.attempt_result import (
    AttemptResult,
    exit_that_counts,
    last_step_in,
    of_a_hang,
    of_an_own_error,
    result_of,
)
from raykeep.supervisor.config import SupervisorConfig
from raykeep.supervisor.launched import save_the_fast_tier
from raykeep.supervisor.launched_result import corrected, last_line_on_a_job
from raykeep.supervisor.losses import Losses
from raykeep.supervisor.nodes import Nodes
from raykeep.supervisor.output import Output
from raykeep.supervisor.restarts import Failure, Restarts
from raykeep.supervisor.stop_requests import StopRequests
from raykeep.util import lock
from raykeep.util.log import ignoring


class Supervisor:
    _output: Output
    _requests: StopRequests
    _record: Supervision
    _losses: Losses
    _nodes: Nodes

    def __init__(self, config: SupervisorConfig, front: int) -> None:
        self._config = config
        self._folder = config.folder
        self._front = front
        self._run: Announcement | None = None  # the last that the command has taken
        self._restarts = Restarts(config.restarts)
        self._added: list[str] = []  # to the command, for it to resume
        self._counts: StepCounts | None = None  # of the last attempt, if only its output has steps
        self._last_step: int | None = None  # in the output of an earlier start of a guarded job

    def run(self, started: Callable[[], object]) -> int:
        descendants.adopt_orphans()
        with self._folder.writing():
            held, earlier = self._take_the_folder()
        started()
        self._go_on_from(earlier)
        code = self._supervise()
        if self._run is not None:  # any other holder ends when the lock is released
            fast_tier.end(self._run.folder)
        held.release()
        received = self._requests.count
        while not self._output.is_delivered and self._requests.count == received:
            self._requests.wait(0.01)
        return code

    def _take_the_folder(self) -> tuple[lock.Lock, Supervision | None]:
        """Return its lock, and the record of the last supervisor."""
        config, folder = self._config, self._folder
        folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.require_no_other_log()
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
        self._losses = Losses(folder, self._output.say)
        self._nodes = Nodes(config, self._requests, self._output.say)
        return held, earlier

    def _go_on_from(self, earlier: Supervision | None) -> None:
        self._added, text, offer = self._nodes.at_first_launch(earlier)
        self._losses.at_first_launch(offer)
        self._last_step = earlier.step if earlier and self._added else None
        if text:
            self._output.say(f"raykeep: {text}")

    def _update(self, **changes: Any) -> None:
        self._record = replace(self._record, **changes)
        with ignoring(OSError):
            documents.write(self._folder.supervision, self._record)

    def _supervise(self) -> int:
        config = self._config
        while True:
            number, left = self._record.attempt + 1, config.restarts - self._restarts.used
            helpers = self._output, self._requests, self._losses, self._nodes
            attempt = Attempt(config, number, left, *helpers)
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
            ended = exit_that_counts(
                own, others, tail, info, reads_the_output=config.restarts_as_a_run
            )
            result = result_of(ended, others, tail, stop, info, guard=config.guard)
            if attempt.hang is not None and stop is None:
                result = of_a_hang(attempt.hang, tail)
            code = (ended if config.restarts_as_a_run else own).code
            code = code if code >= 0 else 128 - code
            self._counts = counts = attempt.counts
            if counts is not None and counts.counts:
                step = counts.steps.last if counts.steps else None
                result = replace(result, finding=replace(result.finding, step=step))
            result, code = corrected(attempt, result, code)
            if stop is None and info is not None and info.cause == "creep":
                self._output.say("raykeep: starting again, to free what the driver has leaked")
                continue
            run, has_failed = attempt.announced, result.state == RunState.FAILED
            if has_failed and run is not None and self._ended_to_start_again(run):
                continue
            exits, has_a_run = [ended, *others], run is not None
            if (settled := self._nodes.settle(result, code, exits, tail, has_a_run)) is None:
                self._output.say("raykeep: the other nodes are not back yet; trying again")
                self._requests.wait(1.0)
                continue
            result, code = settled
            if result.state == RunState.FINISHED and self._run is None:
                self._warn_if_it_did_nothing(tail)
            if result.state not in (RunState.DEAD, RunState.FAILED):
                return self._end(result, code)
            if end := self._after_failure(result):
                if (stop := self._requests.stop) is not None:  # while it waited to restart
                    end = AttemptResult(RunState.STOPPED, Finding(stop.cause, [stop.evidence]))
                    code = end.state.exit_code if config.launch else code
                return self._end(end, code)

    def _after_failure(self, result: AttemptResult) -> AttemptResult | None:
        """Return how the job has ended for good, or None if it is to start again."""
        failure, cause = self._failure(result.finding), result.finding.cause
        given_up = replace(result, state=RunState.FAILED, reported=True)
        if self._may_pass(cause) and self._an_actor_has_tried(failure):
            return given_up
        is_due = failure.follows_progress or self._restarts.first_try_of(failure)
        if self._may_pass(cause) and is_due and self._config.restarts:
            return self._after_an_error(given_up, failure)
        is_listed = self._is_listed(cause)
        if result.reported and not is_listed:
            return result
        reason = None
        if self._config.restart_on is not None and not is_listed:
            reason = f"{cause} is not in --restart-on"
        elif result.state == RunState.FAILED and not is_listed:
            reason = "another start would not help"
        return None if self._after_death(result, failure, reason) else given_up

    def _failure(self, finding: Finding) -> Failure:
        """Note how far the job has got. `guard` judges that only of a run."""
        config = self._config
        failure = Failure(time.time(), finding.cause, "; ".join(finding.evidence[:1]))
        if self._run is not None or not config.guard:
            with ignoring(RaykeepError):
                folder = self._run.folder if self._run else self._folder
                return replace(failure, step=finished_steps(folder), run=str(folder.path))
        elif config.restarts_as_a_run:
            newest = (
                checkpoints.newest_finished(config.resume.pattern)[0] if config.resume else None
            )
            count = self._counts.steps if self._counts else None
            shown = count.last if count else last_step_in(self._output.tail)
            step = self._nodes.step or (shown if self._counts else finding.step)
            return replace(failure, step=step, checkpoint=newest.time if newest else 0.0)
        return failure

    def _is_listed(self, cause: str) -> bool:
        listed = self._config.restart_on or ()
        return cause in listed or (cause == "service" and "exception" in listed)

    def _may_pass(self, cause: str) -> bool:
        """Say whether the rule for errors that may pass holds, as `--restart-on` has no other."""
        listed = self._config.restart_on
        is_default = listed is None or (listed >= WORTH_A_RETRY and not self._is_listed(cause))
        return cause in MAY_PASS and is_default

    def _an_actor_has_tried(self, failure: Failure) -> bool:
        """Say whether the watchdog has given up by the same rule, and so reported the tries."""
        incidents = []
        if (run := self._run) is not None:
            with ignoring(OSError, RaykeepError):
                incidents = read_incidents(incident_paths(run.folder, run.launch))
        return any(
            restart_policy.after_an_error(each, restart_policy.first_try_of(each, incidents))
            for each in incidents
            if each.outcome == IncidentOutcome.LOST and each.cause == failure.cause
        )

    def _after_an_error(self, result: AttemptResult, failure: Failure) -> AttemptResult | None:
        """Give an error that may pass one more try. Returns the end, if it has had that."""
        reason = None
        if first := self._restarts.first_try_of(failure):
            tries = restart_policy.both_tries(*((e.time, e.error) for e in (first, failure)))
            result = replace(result, finding=replace(result.finding, evidence=tries))
            reason = restart_policy.CAME_BACK
        if not self._after_death(result, failure, reason):
            return result
        if failure.cause == "service":
            self._wait_for_a_service()
        return result if self._requests.stop else None

    def _wait_for_a_service(self) -> None:
        seconds, requests = timeouts.current.service, self._requests
        self._output.say(f"raykeep: waiting {seconds:g} s for the service to come back")
        deadline = time.monotonic() + seconds
        while requests.stop is None and time.monotonic() < deadline:
            requests.wait(0.1)
            for folder in {self._folder, self._run.folder if self._run else self._folder}:
                requests.exchange(folder)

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
            self._restarts.after_a_rollback()
            self._output.say(f"raykeep: starting again, to roll back to step {request.step}")
            return True
        if read_avoided(folder).ended_launch == run.launch:
            return self._restarts_to("move off a bad node")
        if request and (not finished_steps(folder) or request.snapshot(folder)):
            return self._restarts_to("go back to a snapshot")
        return False

    def _restarts_to(self, purpose: str) -> bool:
        """Count a restart, and say whether one is left."""
        if self._restarts.take_one(self._failure(Finding("none", []))) is not None:
            return False
        self._output.say(f"raykeep: {self._record_a_restart()}, to {purpose}")
        return True

    def _record_a_restart(self) -> str:
        self._update(restarts=self._record.restarts + 1)
        return f"restart {self._restarts.used} of {self._config.restarts}"

    def _after_death(self, result: AttemptResult, failure: Failure, reason: str | None) -> bool:
        """Record the incident, and say whether to start again. `reason` is one not to."""
        config, incident = self._config, self._incident(result)
        self._nodes.reason = reason or self._restarts.take_one(failure)
        if (resumption := None if self._nodes.reason else self._nodes.for_a_restart()) is None:
            done = f"gave up: {self._nodes.reason}" if config.restarts or result.stacks else ""
            self._record_incident(
                replace(incident, outcome=IncidentOutcome.LOST, done=done), result.finding
            )
            return False
        self._last_step = result.finding.step or self._last_step
        self._added, text, offer = resumption
        done = self._record_a_restart() + f", {text}" * bool(text)
        incident = self._record_incident(replace(incident, done=done), result.finding)
        if self._counts is not None and self._run is None:
            self._losses.on_restart(incident, self._counts, offer)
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

    def _record_incident(self, incident: Incident, finding: Finding) -> Incident:
        """Say and store it, and return it as it is in the supervisor's folder."""
        self._output.say(incident.report())
        folders: dict[RunFolder, Incident] = {self._folder: incident}
        if (
            self._config.guard and incident.outcome == IncidentOutcome.RECOVERING
        ):  # no driver will close it
            folders[self._folder] = replace(incident, outcome=IncidentOutcome.RESTARTED)
        if self._run is not None and not _has_finished(self._run.folder):
            folders[self._run.folder] = incident
            self._amend(_ending(RunState.DEAD, finding))
        for folder, each in folders.items():
            with ignoring(OSError):
                folders[folder] = add_incident(folder, each)
        return folders[self._folder]

    def _amend(self, ending: Ending) -> None:
        assert self._run is not None
        with ignoring(OSError, RaykeepError):
            postmortem.amend_ending(self._run.folder, self._run.launch, ending)

    def _end(self, result: AttemptResult, code: int) -> int:
        """Record how the job has ended for good, and return the exit status."""
        config, state, finding, run = self._config, result.state, result.finding, self._run
        ending = _ending(state, finding)
        if config.launch is not None and state != RunState.FINISHED:
            save_the_fast_tier(config.launch, self._output.say)
        if self._counts is not None:
            self._losses.on_end(self._counts)
        with ignoring(OSError, RaykeepError):
            left = run.folder.read_info() if run else None
            if (
                left
                and left.state not in (RunState.FINISHED, RunState.FAILED)
                and state != RunState.FINISHED
            ):
                self._amend(ending)
        code = code if config.guard else state.exit_code
        self._nodes.leave(result, code)
        self._record = ending.applied_to(self._record)
        self._update(exit_status=code, rank=finding.rank, step=finding.step)
        for folder in (self._folder, *([run.folder] if run else [])):
            with ignoring(OSError):
                folder.stop.unlink(missing_ok=True)
        if line := last_line_on_a_job(config.launch):
            self._output.say(line)
        elif config.guard:
            why = f": {finding.summary} ({finding.cause})" * (finding.cause != "none")
            lines = [f"raykeep: the job {state} with exit status {code}{why}"]
            if state == RunState.STOPPED or (why and self._nodes.are_several):
                lines.append(f"  evidence  {'; '.join(finding.evidence)}")
            self._output.say("\n".join(lines + self._losses.last_lines()))
        elif state == RunState.STOPPED:
            steps = finished_steps(self._folder)
            self._output.say(f"raykeep: stopped after step {steps}; the same command goes on")
        return code


def _has_finished(folder: RunFolder) -> bool:
    """A death in what the command does after its run is not that run's."""
    with ignoring(OSError, RaykeepError):
        return (info := folder.read_info()) is not None and info.state == RunState.FINISHED
    return False


def _ending(state: RunState, finding: Finding) -> Ending:
    return Ending(state, finding.cause, finding.evidence, finding.actor)
