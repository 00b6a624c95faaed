"""Turns one node's result into its report, and all the nodes' reports into the job's result."""

import signal
import time
from collections.abc import Sequence
from dataclasses import replace

from raykeep.diagnose.jobs import ProcessExit
from raykeep.diagnose.log_verdict import Finding
from raykeep.rules.joint_end import broken_link_in, first_cause
from raykeep.store.folder import JOB
from raykeep.store.rounds import Member, Report
from raykeep.store.states import RunState
from raykeep.supervisor.attempt_result import AttemptResult

_LAST_WORDS = 64_000
_VAGUE = "exit", "unknown", "crash"
_AFTER_A_BROKEN_LINK = 0, 1, -signal.SIGABRT


def as_an_effect(
    result: AttemptResult, exits: Sequence[ProcessExit], output: bytes
) -> AttemptResult | None:
    """Return the result of a node that has failed only because its link to a peer broke."""
    finding, link = result.finding, None
    if result.state not in (RunState.DEAD, RunState.FAILED):
        return None
    if finding.cause in ("exception", "service", "network"):
        link = broken_link_in(finding.evidence[:1])
    elif finding.cause in _VAGUE:
        ranks = (each for each in exits if each.rank is not None and not each.ended_by_the_job)
        if all(each.code in _AFTER_A_BROKEN_LINK for each in ranks):
            link = broken_link_in(output[-_LAST_WORDS:].decode(errors="replace").splitlines())
    if link is None:
        return None
    evidence = ["its link to another node broke, so the cause is in that node's output", link[:400]]
    cause = "network" if finding.cause == "network" else "unknown"
    return AttemptResult(RunState.DEAD, Finding(cause, evidence, actor=JOB, step=finding.step))


def report_of(result: AttemptResult, code: int, *, is_an_effect: bool = False) -> Report:
    found, when = result.finding, result.death.time if result.death else time.time()
    where = found.actor, found.rank, found.step, found.doing
    return Report(
        result.state, code, found.cause, found.evidence, when, *where, result.reported, is_an_effect
    )


def of_all_nodes(
    members: Sequence[Member], own: AttemptResult, code: int
) -> tuple[AttemptResult, int]:
    """Return the job's result and exit status. The first of `members` is this node."""
    first = first_cause(members)
    report = first.report
    assert report is not None
    if own.state == report.state and own.state in (RunState.FINISHED, RunState.STOPPED):
        return own, code
    steps = [each.report.step for each in members if each.report and each.report.step is not None]
    evidence = [f"on {first}, {line}" for line in report.evidence[:1]] + report.evidence[1:]
    where = report.rank, report.actor, max(steps, default=None), report.doing
    finding = Finding(report.cause, evidence, *where)
    if first is members[0]:
        return replace(own, finding=finding), code
    return AttemptResult(report.state, finding, reported=report.is_final), report.code
