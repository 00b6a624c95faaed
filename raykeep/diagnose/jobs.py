"""Names the first cause in the end of a whole job: from its processes' exits, or from silence."""

import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

from raykeep.diagnose import causes
from raykeep.diagnose.causes import DEEP, Verdict
from raykeep.diagnose.containers import LastReading
from raykeep.diagnose.exits import Evidence, diagnose
from raykeep.diagnose.log_lines import lines_of, printable
from raykeep.diagnose.log_verdict import SILENCE, Finding
from raykeep.diagnose.missing_commands import (
    NOT_EXECUTABLE,
    NOT_FOUND,
    is_a_launchers,
    tells_of_one,
)
from raykeep.util.memory import amount

# After the others, another start would die in the same way, or was not wanted.
WORTH_A_RETRY = frozenset(
    {"killed", "host_oom", "ray_oom", "crash", "gpu_fault", "hang", "node_lost", "unknown"}
    | {"network"}
    | {"terminated", "hangup"}  # of a part of the job; a signal to the whole is a stop
)
_HELPER_SECONDS = 60.0  # a job that went on for longer did not die of a helper's death
_ANSWER_SECONDS = 300.0  # that a process may take to save and leave after a signal
_TOGETHER_SECONDS = 2.0
_NEAR_THE_LIMIT_SECONDS = 120.0
_IN_A_TEARDOWN = "terminate called without an active exception"


@dataclass(frozen=True)
class ProcessExit:
    time: float
    pid: int
    name: str
    rank: int | None
    evidence: Evidence
    ended_by_the_job: bool = False  # as a launcher ends the other ranks
    signal: tuple[float, str, str] | None = None  # the last from outside: time, name and account
    growth: str | None = None
    is_the_command: bool = False
    parent: int | None = None
    is_awaited: bool = False  # by a shell, which has started it in the foreground

    @property
    def code(self) -> int:
        return os.waitstatus_to_exitcode(self.evidence.wait_status or 0)

    @property
    def was_signalled(self) -> bool:
        if self.signal is None or self.time - self.signal[0] >= _ANSWER_SECONDS:
            return False
        # No kill follows a hang-up as it does a SIGTERM, so the process had survived that.
        return not (self.signal[1] == "SIGHUP" and self.code == -signal.SIGKILL)


def cause_of_stop(name: str, now: float, slurm_end: float | None) -> str:
    """Name the cause for a signal that asks the whole job to stop."""
    near_the_limit = slurm_end is not None and abs(slurm_end - now) < _NEAR_THE_LIMIT_SECONDS
    if name in ("SIGUSR1", "SIGUSR2") or (name == "SIGTERM" and near_the_limit):
        return "time_limit"
    return "interrupted" if name == "SIGQUIT" else causes.of_signal(name)


def of_a_command(
    command: ProcessExit, others: Sequence[ProcessExit], log: Finding, last_words: str
) -> tuple[Finding, ProcessExit | None]:
    """Diagnose a command's end. Also returns the process that died first, if one is known."""
    first = _first(command, others)
    if first is None:
        return Finding("none", ["the command exited with status 0"], step=log.step), None
    verdict = _of_one(first, last_words)
    if verdict.cause == "exit" and (missing := _of_a_missing_command(first, log, last_words)):
        return Finding("not_found", [*missing, _status(command)], step=log.step), first
    if log.cause == "not_found":  # which the job has gone on after
        log = Finding("none", [], step=log.step)
    said = [] if log.cause == "none" else log.evidence
    # Python aborts so on its way out after an exception, if a thread of gloo's is still running.
    is_its_teardown = first.code == -signal.SIGABRT and _IN_A_TEARDOWN in last_words
    if _log_knows_better(first, verdict, log) or (is_its_teardown and log.cause == "exception"):
        rank = first.rank if log.rank is None and log.cause != "hang" else log.rank
        return replace(log, rank=rank, actor=None, evidence=[*said, _status(command)]), None
    evidence = verdict.evidence + [f"it {first.growth}"] * bool(first.growth)
    evidence += said[:1] if log.cause == verdict.cause else []
    if first is not command:
        later = [e.name for e in others if e.ended_by_the_job and e.rank is not None]
        if later := [name for name in later if name != first.name]:
            evidence.append(
                f"its launcher then ended {len(later)} other rank{'s' * (len(later) > 1)}"
            )
        evidence.append(_status(command))
    return Finding(verdict.cause, evidence, first.rank, first.name, log.step, log.doing), first


def _of_a_missing_command(first: ProcessExit, log: Finding, last_words: str) -> list[str]:
    """Return the evidence that an exit was for want of a program, if it was."""
    said = log.evidence[:1] if log.cause == "not_found" else []
    if first.code in (NOT_EXECUTABLE, NOT_FOUND):
        lines = [printable(each.whole) for each in lines_of(last_words)]
        what = "find" if first.code == NOT_FOUND else "execute"
        status = f"a shell exits with status {first.code} if it cannot {what} a command"
        return [each[:400] for each in lines if tells_of_one(each)][-1:] or said or [status]
    # A script often goes on after a shell's message, and may then exit for another reason.
    return [line for line in said if is_a_launchers(line)]


def hidden_failure(
    command: ProcessExit, others: Sequence[ProcessExit], log: Finding
) -> ProcessExit | None:
    """Return the failure behind a shell script's status of 0, as with `python train.py | tee`.

    An exit status counts only if the output tells of a death too, as `grep` may exit with 1.
    """

    def has_failed(each: ProcessExit) -> bool:
        is_recent = command.time - each.time < _HELPER_SECONDS
        if each.ended_by_the_job or not (each.is_awaited and is_recent):
            return False
        if each.code in (0, -signal.SIGPIPE, 128 + signal.SIGPIPE):
            return False
        return not 0 < each.code <= 128 or log.cause not in ("none", "unknown")

    if log.cause == "none" and SILENCE not in log.evidence:  # it says that it has finished
        return None
    failed = next(filter(has_failed, reversed(others)), None)
    if failed is None and log.cause == "not_found" and not log.step:  # it was too brief to be seen
        return replace(command, evidence=Evidence(wait_status=NOT_FOUND << 8))
    return failed


def _first(command: ProcessExit, others: Sequence[ProcessExit]) -> ProcessExit | None:
    def matters(each: ProcessExit) -> bool:
        before = command.time - each.time
        if before < 0 or each.ended_by_the_job:
            return False
        if command.code == 0:  # Lightning exits so after a SIGTERM, and then so does its script
            return each.was_signalled and before < _TOGETHER_SECONDS
        if each.rank is not None:
            return each.code != 0 or each.was_signalled
        has_outlived_a_hangup = not each.code and each.signal and each.signal[1] == "SIGHUP"
        if has_outlived_a_hangup or _went_with_another(each, [command, *others]):
            return False
        return (each.code < 0 or each.was_signalled) and before < _HELPER_SECONDS

    def began(each: ProcessExit) -> float:
        if each.signal is not None and each.was_signalled:
            return each.signal[0] - _TOGETHER_SECONDS
        # A large process takes a while to be gone, and its peers may fail of that sooner.
        return each.time - _TOGETHER_SECONDS * (each.code < 0)

    candidates = [*filter(matters, others)]
    if command.code != 0 or command.was_signalled:
        candidates.append(command)
    return min(candidates, key=began, default=None)


def _went_with_another(helper: ProcessExit, everyone: Sequence[ProcessExit]) -> bool:
    """Say whether a helper died with its parent, as Ray's do. It may be seen to go first."""
    evidence = helper.evidence
    if helper.code != -signal.SIGKILL or evidence.oom_kills or evidence.kernel_log:
        return False
    together = (each for each in everyone if abs(each.time - helper.time) < _TOGETHER_SECONDS)
    return any(each.pid == helper.parent and each.code < 0 for each in together)


def _of_one(death: ProcessExit, last_words: str) -> Verdict:
    verdict = diagnose(replace(death.evidence, stderr=last_words))
    if death.signal is None or not death.was_signalled:
        return verdict
    at, name, account = death.signal
    if verdict.cause in DEEP or (death.code < 0 and verdict.cause == "crash"):
        return Verdict(verdict.cause, [*verdict.evidence, account])
    how = f"exited with status {death.code}" if death.code >= 0 else "died"
    return Verdict(
        cause_of_stop(name, at, None), [account, f"it {how} {death.time - at:.1f} s later"]
    )


def _log_knows_better(first: ProcessExit, verdict: Verdict, log: Finding) -> bool:
    if log.cause == "none" or first.was_signalled:
        return False
    if first.code >= 0:  # which says little, and ranks that fail together exit in any order
        return log.cause not in ("unknown", "exit") or (first.rank is None and log.rank is not None)
    if verdict.cause == "killed" and log.cause in (
        "host_oom",
        "ray_oom",
        "time_limit",
        "node_lost",
    ):
        return True
    # A program that fails may kill its helpers on the way out.
    is_helper = first.rank is None and not first.is_the_command
    failed = log.cause in DEEP or log.cause in ("exception", "service", "hang")
    return is_helper and failed and verdict.cause in ("killed", "terminated", "unknown")


def _status(command: ProcessExit) -> str:
    return (
        f"the command's exit status was {command.code if command.code >= 0 else 128 - command.code}"
    )


@dataclass(frozen=True)
class Silence:
    """A supervisor's last heartbeat, beside the machine as it is now."""

    when: str
    host: str
    is_this_machine: bool
    has_rebooted: bool
    memory_used: int
    memory_limit: int
    oom_kills_since: int
    seconds_to_slurms_end: float | None
    in_a_login_session: bool
    seconds_since_hangup: float | None
    container: LastReading | None = None  # if it was in another than this process is


def of_silence(silence: Silence) -> Verdict:
    """Diagnose a job that ended together with its supervisor, from the last heartbeat."""
    share = silence.memory_used / silence.memory_limit
    evidence = [
        f"the job and its supervisor were last alive at {silence.when} on {silence.host}",
        f"memory was then at {share:.0%} of {amount(silence.memory_limit)}",
    ]
    if (left := silence.seconds_to_slurms_end) is not None and abs(left) < _NEAR_THE_LIMIT_SECONDS:
        return Verdict("time_limit", [*evidence, "that is when its Slurm job was to end"])
    if silence.container is not None:
        evidence[-1] = str(silence.container)
        if silence.container.was_full and not (silence.is_this_machine and silence.has_rebooted):
            return Verdict("host_oom", evidence)
    if not silence.is_this_machine:
        return Verdict("unknown", [*evidence, "ask on that machine, which may know more"])
    if silence.has_rebooted:
        evidence.append("the machine has been started again since, then or later")
        return Verdict("node_lost", evidence)
    if silence.oom_kills_since > 0:
        evidence.append(f"the kernel's oom_kill count has risen by {silence.oom_kills_since} since")
        if share >= 0.9:
            return Verdict("host_oom", evidence)
    evidence.append("the supervisor caught no signal to end, so it was killed outright")
    hangup = silence.seconds_since_hangup
    if silence.in_a_login_session and hangup is not None and hangup < _NEAR_THE_LIMIT_SECONDS:
        evidence.append("its terminal had just closed: see what `raykeep doctor` says of logouts")
    return Verdict("killed", evidence)
