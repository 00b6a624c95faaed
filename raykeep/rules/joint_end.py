"""Decides alike on every node what became of a job, and what it goes on from. Pure functions."""

import re
from collections.abc import Sequence

from raykeep.diagnose.causes import DEEP
from raykeep.store.rounds import Member
from raykeep.store.states import RunState

_BROKEN_LINK = re.compile(
    r"(?:gloo|nccl|tcpstore|c10d|socket|Dist\w+Error|RuntimeError).*(?:by (?:remote )?peer"
    r"|broken pipe|connection (?:reset|refused|closed|was likely closed)|failed to (?:recv|send)"
    r"|remote process exited|communicator was aborted)"
    r"|Rendezvous(?:Closed|Connection|State)Error|DistNetworkError|connectFullMesh",
    re.IGNORECASE,
)
# A peer's end can bring each of the later ones about.
_FIRST_CAUSES = [
    *sorted(DEEP - {"network"}),
    *("node_lost", "killed", "terminated", "hangup", "not_found", "service", "exception", "exit"),
    *("crash", "network", "hang", "unknown"),
]


def broken_link_in(lines: Sequence[str]) -> str | None:
    """Return the first of these lines that only says that a peer has gone."""
    return next(filter(_BROKEN_LINK.search, lines), None)


def first_cause(members: Sequence[Member]) -> Member:
    """Return the node whose report holds for all: a stop, else the failure behind the others."""

    def precedence(member: Member) -> tuple[bool, bool, bool, bool, int, float]:
        report = member.report
        assert report is not None
        order = [*_FIRST_CAUSES, report.cause].index(report.cause)
        is_a_stop, has_finished = (report.state == e for e in (RunState.STOPPED, RunState.FINISHED))
        was_asked = member.stop is not None
        return not is_a_stop, has_finished, report.is_an_effect, not was_asked, order, report.time

    return min(members, key=precedence)


def newest_of_all(lists: Sequence[Sequence[str]]) -> list[str]:
    """Return the first name of the first list that every list has, or none."""
    return [name for name in lists[0] if all(name in each for each in lists)][:1]
