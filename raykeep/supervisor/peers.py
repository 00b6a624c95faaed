"""Keeps the supervisors of a job's nodes in step, through the run folder that they share.

Each reports how its command has ended, and all take the same report for the job's. None starts
again until every other is ready to, and one that gives up ends them all. A node that shares no
folder, and a job on one node, have no peers, and so never wait.
"""

import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from raykeep import timeouts
from raykeep.rules.joint_end import newest_of_all
from raykeep.store.rounds import Member, Place, Report, Round
from raykeep.store.states import RunState
from raykeep.store.stop import StopRequest
from raykeep.store.supervision import DEFAULT_GRACE
from raykeep.supervisor.config import Seat
from raykeep.supervisor.stop_requests import StopRequests
from raykeep.util import disk, lock
from raykeep.util.log import ignoring

_POLL_SECONDS = 0.25
_SECONDS_FOR_A_CAUSE = 5.0  # to come out here, once a peer has reported only an effect
_SECONDS_TO_SAY = 3.0  # after which a wait is announced


class Peers:
    def __init__(self, seat: Seat, requests: StopRequests, say: Callable[[str], None]) -> None:
        self.seat = seat
        self._requests, self._say = requests, say
        self._round = Round.latest(seat.shared)
        self._me: Member | None = None  # until the job is known to have several nodes
        self._held: lock.Lock | None = None
        self._others: list[Member] = []  # with a report for each that is lost
        self._stops: list[StopRequest] = []  # that have come from them
        self._look_at = 0.0
        self._end_at = float("inf")

    @property
    def has_nodes(self) -> bool:
        return self._me is not None

    @property
    def is_alone(self) -> bool:
        """Whether the job has other nodes, and none of them is seen in the folder."""
        return self.has_nodes and not self._others

    def join(self, place: Place, checkpoints: Sequence[str] = (), *, goes_on: bool = False) -> None:
        """Enter the round that the other nodes are beginning, or else begin one."""
        seat, latest = self.seat, Round.latest(self.seat.shared)

        def awaits_me(member: Member, is_alive: bool) -> bool:
            if (report := member.report) is not None:  # as of a typo, while this node was starting
                return report.state == RunState.FAILED and report.time > seat.began
            return is_alive

        members = latest.members()
        is_open = latest.number and all(e.node != seat.node and awaits_me(e, a) for e, a in members)
        me = Member(
            seat.node, socket.gethostname(), seat.command_hash, place, [*checkpoints], goes_on
        )
        self._enter(latest if is_open else latest.later(), me)

    def forget_the_last_job(self) -> None:
        """Remove the record of an earlier job's nodes, as this one may have no others."""
        with ignoring(OSError):
            if not any(is_alive for _, is_alive in self._round.members()):
                disk.remove_tree(self.seat.shared.rounds)

    def await_earlier_peers(self, *, is_new_here: bool) -> None:
        """Wait for the nodes that have shared this folder before, to agree on a checkpoint."""
        assert self._me is not None
        before = len(self._round.later(-1).members())
        follows = is_new_here and self._me.node > 0 and self.seat.shared.supervision.exists()
        needed = min(self._me.place.fewest, max(before, 2 * follows))

        def are_here() -> bool:
            has_begun = any(each.chosen is not None for each in self._others)
            return has_begun or len(self._others) + 1 >= needed or self._requests.stop is not None

        self._wait(are_here, "the job's other nodes to be launched", timeouts.current.node)

    def choose(self) -> list[str] | None:
        """Return the name of the checkpoint that all go on from, or none. None with no peers."""
        if self._me is None:
            return None
        everyone = sorted([self._me, *self._others], key=lambda each: each.node)
        newest = newest_of_all([each.checkpoints for each in everyone]) * everyone[0].goes_on
        chosen = next((each.chosen for each in everyone if each.chosen is not None), newest)
        self._tell(chosen=chosen)
        return chosen if self._others else None

    def has_one_failed(self) -> bool:
        """Exchange any stop, and say whether the command must end now for a peer's sake."""
        if self._me is None or (now := time.monotonic()) < self._look_at:
            return False
        self._look_at = now + _POLL_SECONDS
        self._look()
        reports = filter(None, (each.report for each in self._others))
        for each in (each for each in reports if each.state in (RunState.DEAD, RunState.FAILED)):
            if not each.is_an_effect:
                return True
            if self._requests.stop is None:  # or that may have broken the link
                self._end_at = min(self._end_at, now + _SECONDS_FOR_A_CAUSE)
        return now >= self._end_at

    def report(self, report: Report) -> list[Member]:
        """Tell how the command has ended, and return every node once each has, or none if alone."""
        if self._me is None:
            return []
        self._tell(report=report)
        has_finished = report.state == RunState.FINISHED

        def have_ended() -> bool:
            is_overdue = time.monotonic() > self._requests.deadline + DEFAULT_GRACE
            return is_overdue or all(each.report for each in self._others)

        is_patient = has_finished or self._requests.stop is not None
        limit = float("inf") if is_patient else timeouts.current.node
        self._wait(have_ended, "the command to end on the other nodes", limit)
        others = [each if each.report else _lost(each, "does not answer") for each in self._others]
        return [self._me, *others] if others else []

    def meet_again(self, checkpoints: Sequence[str]) -> str | None:
        """Enter the next round, and wait for the others. Returns a reason not to restart."""
        if self._me is None or self._me.report is None:
            return None
        last, held, peers = self._round, self._held, len(self._others)
        fresh = Member(self._me.node, self._me.host, self._me.command_hash, self._me.place)
        needed, reasons = min(peers, fresh.place.fewest - 1), list[str]()

        def are_ready() -> bool:
            before = [(e, alive) for e, alive in last.members() if e.node != fresh.node]
            self._look()
            here = {each.node for each in self._others}
            for each, _ in before:
                self._take_a_stop(each)
                if each.has_left and each.node not in here:
                    reasons.append(
                        f"{each} does not restart" + f", as {each.reason}" * bool(each.reason)
                    )
            if self._requests.stop is not None:
                reasons.append("it was stopped meanwhile")
            are_coming = any(alive and each.node not in here for each, alive in before)
            return bool(reasons) or (len(here) >= needed and not are_coming)

        self._enter(last.later(), replace(fresh, checkpoints=[*checkpoints], goes_on=True))
        what = "every node to be ready to restart. Launch the same command on one that is lost"
        if not self._wait(are_ready, what, seconds := timeouts.current.node):
            reasons.append(f"not every node was back within {seconds:g} s")
        if held is not None:
            held.release()
        return next(iter(reasons), None)

    def leave(self, report: Report, reason: str | None) -> None:
        """Tell the others that this node has ended for good."""
        if self._me is not None:
            self._tell(report=self._me.report or report, has_left=True, reason=reason)

    def _enter(self, new: Round, me: Member) -> None:
        self._round, self._me, self._others, self._end_at = new, me, [], float("inf")
        with ignoring(OSError):
            new.path.mkdir(parents=True, exist_ok=True)
            self._held = lock.acquire(new.lock_of(me.node), timeout=5.0)
            new.write(me)
            disk.remove_tree(new.later(-3).path)
        self._look()

    def _tell(self, **changes: Any) -> None:
        assert self._me is not None
        self._me = replace(self._me, **changes)
        with ignoring(OSError):
            self._round.write(self._me)

    def _look(self) -> None:
        assert self._me is not None
        with ignoring(OSError):
            self._others = [
                each if is_alive or each.report else _lost(each, "has gone without a word")
                for each, is_alive in self._round.members()
                if each.node != self._me.node
            ]
        for each in self._others:
            self._take_a_stop(each)
        if (stop := self._requests.stop) not in (*self._stops, self._me.stop):
            self._tell(stop=stop)

    def _take_a_stop(self, peer: Member) -> None:
        stop, report = peer.stop, peer.report
        if report and report.state == RunState.STOPPED and not (stop or self._requests.stop):
            stop = StopRequest(report.cause, "; ".join(report.evidence), DEFAULT_GRACE)
        if stop is not None:
            stop = replace(stop, evidence=f"on {peer}, {stop.evidence}")
            if stop not in self._stops:
                self._stops.append(stop)
                self._requests.request(stop)

    def _wait(self, is_over: Callable[[], bool], what: str, seconds: float) -> bool:
        began, has_said = time.monotonic(), False
        while True:
            self._requests.exchange(self.seat.folder)
            self._look()
            if (is_met := is_over()) or (waited := time.monotonic() - began) > seconds:
                return is_met
            if waited > _SECONDS_TO_SAY and not has_said:
                has_said = True
                self._say(f"raykeep: waiting for {what}")
            self._requests.wait(_POLL_SECONDS / 2)


def _lost(member: Member, how: str) -> Member:
    evidence = [f"its supervisor {how}"]
    return replace(member, report=Report(RunState.DEAD, 1, "node_lost", evidence, 0.0))
