"""Corrects an attempt's diagnosis by what only the processes of a launched command know."""

import shlex
from dataclasses import replace

from raykeep.diagnose.log_verdict import Finding
from raykeep.store import launching
from raykeep.store.folder import DRIVER, RunFolder
from raykeep.store.states import RunState
from raykeep.store.supervision import read_supervision
from raykeep.supervisor.attempt import Attempt
from raykeep.supervisor.attempt_result import AttemptResult
from raykeep.supervisor.launched import LaunchedJob


def corrected(attempt: Attempt, result: AttemptResult, code: int) -> tuple[AttemptResult, int]:
    """Return the result and the exit status that a launched command's attempt really has."""
    if (job := attempt.launched) is None:
        return result, code
    if job.submission is not None:
        result, code = _of_a_submission(job, job.submission, result, code)
    else:
        result, code = _of_its_trainings(attempt, job, result, code)
    is_known = bool(launching.read_hooks(job.launch, "imports"))
    has_failed = result.state in (RunState.DEAD, RunState.FAILED)
    if result.state == RunState.STOPPED or (has_failed and is_known):  # as under `raykeep run`
        code = result.state.exit_code
    return result, code


def _of_its_trainings(
    attempt: Attempt, job: LaunchedJob, result: AttemptResult, code: int
) -> tuple[AttemptResult, int]:
    own = [each for each in job.trainings if each.counts_its_steps]
    if own and (own[-1].steps, own[-1].doing) != (None, None):
        result = replace(result, finding=replace(result.finding, step=own[-1].step))
    if job.has_ranks:  # whose saves are staged, so that a death in one does not point at memory
        result = replace(result, finding=replace(result.finding, doing=None))
    is_done = job.trainings and all(each.is_finished for each in job.trainings)
    is_in_its_exit = attempt.command_pid in launching.read_hooks(job.launch, "exits") and code > 128
    if is_done and (code == 0 or is_in_its_exit):
        return AttemptResult(RunState.FINISHED, Finding("none", []), reported=True), 0
    if result.state == RunState.STOPPED:
        return result, code
    ending = launching.read_ending(job.launch)
    has_a_run = attempt.announced is not None and _is_under_way(job, attempt.announced.folder)
    is_silent = result.finding.cause == "exit" or (has_a_run and not result.reported)
    if ending is None and not job.knows_the_status and is_silent:
        evidence = ["it has ended, and without ptrace only its parent could see how"]
        finding = Finding("unknown", evidence, actor=DRIVER, step=result.finding.step)
        return AttemptResult(RunState.DEAD, finding), code
    if ending is None or has_a_run:  # which has recorded its own end
        return result, code
    finding = Finding(ending.cause or "unknown", ending.evidence, actor=ending.died or DRIVER)
    finding = replace(finding, step=result.finding.step)
    return AttemptResult(ending.state, finding, reported=ending.state == RunState.FAILED), 1


def _is_under_way(job: LaunchedJob, folder: RunFolder) -> bool:
    unfinished = (each for each in job.trainings if not each.is_finished)
    return any(each.folder_below(job.launch.folder) == folder for each in unfinished)


def last_line_on_a_job(launch: launching.Launch | None) -> str | None:
    """Say what has become of a job that the command has submitted, which may outlast it."""
    job = launch and launching.read_submission(launch.supervisors_folder)
    if not launch or not job:
        return None
    folder = RunFolder(launch.files.jobs / job.name)
    if (theirs := read_supervision(folder)) is None:
        return f"raykeep: the command has ended; for its job, ask `ray job status {job.job_id}`"
    if theirs.state != RunState.RUNNING:
        return f"raykeep: job {job.job_id} has {theirs.state}; its output is in {folder.log}"
    watch = f"raykeep status --follow {shlex.quote(launch.path)}"
    return f"raykeep: job {job.job_id} goes on. Watch it with: {watch}"


def _of_a_submission(
    job: LaunchedJob, submission: launching.Submission, result: AttemptResult, code: int
) -> tuple[AttemptResult, int]:
    """The supervisor on the head makes the restarts, so the job is never submitted again."""
    theirs = read_supervision(RunFolder(job.launch.files.jobs / submission.name))
    if theirs is not None and theirs.state not in (RunState.RUNNING, RunState.FINISHED):
        finding = Finding(theirs.cause or "none", theirs.evidence, actor=theirs.died)
        return AttemptResult(theirs.state, finding, reported=True), theirs.exit_status or 1
    state = RunState.FAILED if result.state == RunState.DEAD else result.state
    return replace(result, state=state, reported=True), code
