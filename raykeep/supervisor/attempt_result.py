"""Decides what became of one attempt, and whether to make another."""

import errno
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace

from raykeep.diagnose import jobs, log_verdict
from raykeep.diagnose.errors import cause_of_exception
from raykeep.diagnose.jobs import ProcessExit
from raykeep.diagnose.log_progress import steps_done
from raykeep.diagnose.log_text import passages
from raykeep.diagnose.log_verdict import Finding
from raykeep.diagnose.missing_commands import NOT_EXECUTABLE, NOT_FOUND, may_be_tolerated
from raykeep.errors import RaykeepError
from raykeep.store.folder import DRIVER, RunInfo
from raykeep.store.states import RunState
from raykeep.store.stop import StopRequest
from raykeep.supervisor.hangs import Hung
from raykeep.util.log import ignored

DEATHS_WITHOUT_A_STEP = 3
_LAST_WORDS = 16_000
_OWN_FAILURE = 125  # as with `env` and `timeout`
_ASKED_TO_END = "terminated", "interrupted", "hangup", "time_limit"


class CannotRun(OSError):
    """The command itself cannot be executed."""


@dataclass(frozen=True)
class AttemptResult:
    state: RunState
    finding: Finding
    death: ProcessExit | None = None  # the first
    reported: bool = False  # the job has said it itself
    stacks: str = ""


def result_of(
    command: ProcessExit,
    others: Sequence[ProcessExit],
    output: bytes,
    stop: StopRequest | None,
    run: RunInfo | None,
    *,
    guard: bool,
) -> AttemptResult:
    """Diagnose an attempt. `run` is what it left in a run folder, if it took one."""
    if run is not None and run.state == RunState.FINISHED and not guard:
        return AttemptResult(RunState.FINISHED, Finding("none", []), reported=True)
    if stop is not None:
        return AttemptResult(
            RunState.STOPPED, Finding(stop.cause, [stop.evidence], step=_of_log(output).step)
        )
    if run is not None and run.died is not None:
        return AttemptResult(
            RunState.DEAD, Finding(run.cause or "unknown", run.evidence, actor=run.died)
        )
    if (
        run is not None
        and run.state in (RunState.STOPPED, RunState.FAILED)
        and (command.code or not guard)
    ):
        finding = Finding(run.cause or "none", run.evidence or [run.error or ""], actor=DRIVER)
        return AttemptResult(run.state, finding, reported=True)
    last_words = output[-_LAST_WORDS:].decode(errors="replace")
    # A driver's output is full of its actors' deaths, which it has survived.
    survivor = run is not None and run.state == RunState.RUNNING and command.code < 0
    log = _of_log(b"" if survivor else output)
    finding, death = jobs.of_a_command(command, others if guard else [], log, last_words)
    if not guard and run is None and command.code == 1:  # it refused to begin
        lines = last_words.strip().splitlines()[-1:]
        return AttemptResult(
            RunState.FAILED, Finding("exception", lines, actor=DRIVER), reported=True
        )
    if not guard or survivor:
        return AttemptResult(
            RunState.DEAD, replace(finding, actor=DRIVER, rank=None), death or command
        )
    if finding.cause == "none":
        return AttemptResult(RunState.FINISHED, finding)
    # Without the tracer, only the log tells of a signal to a launcher.
    to_the_whole = command.code == 0 or death is command or (death is None and finding.rank is None)
    if finding.cause in _ASKED_TO_END and to_the_whole:
        return AttemptResult(RunState.STOPPED, finding, death)
    return AttemptResult(
        RunState.DEAD if finding.cause in jobs.WORTH_A_RETRY else RunState.FAILED, finding, death
    )


def exit_that_counts(
    command: ProcessExit,
    others: Sequence[ProcessExit],
    output: bytes,
    run: RunInfo | None,
    *,
    reads_the_output: bool,
) -> ProcessExit:
    """Return the command's exit, or a failure that its status of 0 hides, as `| tee` does.

    A script that catches its run's error and exits with 0 has not failed.
    """
    if command.code or (run is not None and run.state not in (RunState.RUNNING, RunState.FAILED)):
        return command
    if run is not None and (seen := [e for e in others if e.pid == run.driver_pid and e.code]):
        return seen[-1]
    if not reads_the_output:
        return command
    log = _of_log(output)
    if log.cause == "not_found" and may_be_tolerated(log.evidence[0], output):
        log = Finding("unknown", [])
    return jobs.hidden_failure(command, others, log) or command


def last_step_in(output: bytes) -> int | None:
    """Return the last step that the output shows to be done."""
    counts = [count for _, count in steps_done(output.decode(errors="replace")) if count]
    return counts[-1] if counts else None


def of_a_hang(hung: Hung, output: bytes) -> AttemptResult:
    """Diagnose an attempt that the supervisor has killed. Its output may say why it hung."""
    log = _of_log(b"" if hung.actor else output.partition(b"Fatal Python error: Aborted")[0])
    said = [f"its output has: {line}" for line in log.evidence[:1] if log.cause != "none"]
    finding = Finding("hang", [*hung.evidence, *said], actor=hung.actor, step=log.step)
    return AttemptResult(RunState.DEAD, finding, stacks=hung.stacks)


def of_an_own_error(program: str, error: OSError) -> tuple[AttemptResult, int]:
    """Diagnose an attempt that the supervisor could not start or follow, with the exit status."""
    if isinstance(error, CannotRun):
        finding = Finding("not_found", [f"cannot run {program}: {error.strerror}"])
        code = NOT_FOUND if error.errno == errno.ENOENT else NOT_EXECUTABLE
    else:
        cause = cause_of_exception(error)
        text = f"the supervisor itself failed, and so the job is not running: {error}"
        finding, code = Finding(cause, [text], actor="the supervisor"), _OWN_FAILURE
    return AttemptResult(RunState.FAILED, finding, reported=True), code


def _of_log(output: bytes) -> Finding:
    try:
        events = log_verdict.events_of(passages(io.BytesIO(output), "", []))
    except RaykeepError as error:  # it is not text
        ignored(error)
        events = log_verdict.events_of([])
    return log_verdict.explain({"": events})


def reason_to_give_up(restarts: int, budget: int, steps_at_deaths: Sequence[int]) -> str | None:
    """Say why not to restart. `steps_at_deaths` has the finished steps at each death so far."""
    last = steps_at_deaths[-DEATHS_WITHOUT_A_STEP - 1 :]
    if len(last) > DEATHS_WITHOUT_A_STEP and len(set(last)) == 1:
        return f"{DEATHS_WITHOUT_A_STEP} restarts in a row finished no step"
    if restarts >= budget:
        return f"--restarts is {budget}"
    return None
