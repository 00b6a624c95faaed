"""Turns one node's result into its report, and all the nodes' reports into the job's result."""

import re
import signal
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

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
_RANK = re.compile(r"\[rank(\d+)\]")  # with which torch begins a rank's errors
_SECONDS_TO_ABORT = 2.0  # in which a peer may fail of that, and be gone sooner


def as_an_effect(
    result: AttemptResult, exits: Sequence[ProcessExit], output: bytes
) -> AttemptResult | None:
    """Return the result of a node that has failed only because its link to a peer broke."""
    finding, link = result.finding, None
    if result.state not in (RunState.DEAD, RunState.FAILED):
        return None
    ranks = [each for each in exits if each.rank is not None and not each.ended_by_the_job]
    lines = output[-_LAST_WORDS:].decode(errors="replace").splitlines()
    if finding.cause in ("exception", "service", "network"):
        link = broken_link_in(finding.evidence[:1])
    elif finding.cause in _VAGUE and all(each.code in _AFTER_A_BROKEN_LINK for each in ranks):
        link = broken_link_in(lines)
    if link is None or _began_here(ranks, lines):
        return None
    evidence = ["its link to another node broke, so the cause is in that node's output", link[:400]]
    cause = "network" if finding.cause == "network" else "unknown"
    return AttemptResult(RunState.DEAD, Finding(cause, evidence, actor=JOB, step=finding.step))


def _began_here(ranks: Sequence[ProcessExit], lines: Sequence[str]) -> bool:
    """Say whether a rank failed first with no word of a broken link, and so broke the others'."""
    speakers = [_RANK.findall(line) for line in lines if broken_link_in([line])]
    named = {int(rank) for each in speakers for rank in each}
    failed = [each for each in ranks if each.code]
    failed.sort(key=lambda each: each.time - _SECONDS_TO_ABORT * (each.code < 0))
    unnamed = [*takewhile(lambda each: each.rank not in named, failed)]
    return bool(speakers) and len(unnamed) > speakers.count([])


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
