"""Does for a supervisor all that its job's other nodes ask of it. On one node it does nothing.

With a shared run folder, `Peers` keeps the nodes in step. Without one, a broken link is the only
sign of another node's end. This node then restarts, and gives up if nobody comes to the rendezvous.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace

from raykeep import timeouts
from raykeep.diagnose.jobs import ProcessExit
from raykeep.diagnose.log_verdict import Finding
from raykeep.store import launching
from raykeep.store.folder import JOB
from raykeep.store.launching import Launch
from raykeep.store.rounds import OFFERS_VARIABLE
from raykeep.store.states import RunState
from raykeep.store.supervision import Supervision
from raykeep.supervisor import resuming
from raykeep.supervisor.attempt_result import AttemptResult
from raykeep.supervisor.config import Seat, SupervisorConfig
from raykeep.supervisor.job_processes import JobProcesses
from raykeep.supervisor.node_results import as_an_effect, of_all_nodes, report_of
from raykeep.supervisor.peers import Peers
from raykeep.supervisor.rendezvous import Rendezvous
from raykeep.supervisor.resuming import Choices, Resumption
from raykeep.supervisor.stop_requests import StopRequests

_COLLECTIVE_TIMEOUT = 1800.0  # after which a peer has noticed a death, if not by its link


class Nodes:
    def __init__(
        self, config: SupervisorConfig, requests: StopRequests, say: Callable[[str], None]
    ) -> None:
        self._config = config
        self._peers = Peers(config.seat or Seat(config.folder), requests, say)
        self._rendezvous = Rendezvous(None)
        self._launch: Launch | None = None
        self._was_ended = False  # this start, as it waited in vain
        self._has_seen_others = False  # as variables alone may be those of a job on one node
        self._offers: list[str] = []
        self._shared: list[str] | None = None  # the checkpoint that the ranks found in common
        self._patience: float | None = None  # seconds left for unseen nodes to come back
        self.step: int | None = None  # at the last failure, if peers have reported too
        self.reason: str | None = None  # why this node does not restart

    @property
    def are_several(self) -> bool:
        return self._peers.has_nodes

    def at_first_launch(self, earlier: Supervision | None) -> Resumption:
        peers, place = self._peers, self._peers.seat.place
        choices = Choices(self._config.resume, lists_all=place is not None)
        why = resuming.reason_to_go_on(earlier)
        if place is None and self._config.seat is not None and not peers.seat.node:
            peers.forget_the_last_job()
        if place is not None:
            peers.join(place, choices.names, goes_on=why is not None)
            if self._config.resume is not None:
                peers.await_earlier_peers(is_new_here=earlier is None)
        chosen = peers.choose()
        if self._config.resume is None:
            return Resumption([], "")
        if why is None and not chosen:
            return choices.anew()
        resumption = self._take(choices, chosen)
        return resumption._replace(text=f"going on {why or 'with the job'}, {resumption.text}")

    def for_a_restart(self) -> Resumption | None:
        """Wait until every node is ready. Returns None, with a `reason`, if one will not be."""
        choices = Choices(self._config.resume, lists_all=self._peers.has_nodes)
        self.reason = self._peers.meet_again(choices.names)
        if self.reason is not None:
            return None
        chosen, shared, self._shared = self._peers.choose(), self._shared, None
        return self._take(choices, shared if chosen is None else chosen)

    def _take(self, choices: Choices, chosen: list[str] | None) -> Resumption:
        self._offers = choices.names_from(chosen)
        return choices.resumption(chosen)

    def begin(self, launch: Launch | None) -> dict[str, str]:
        """Prepare for a start of the command, and return the variables that it needs."""
        self._launch, self._rendezvous, self.step = launch, Rendezvous(launch), None
        self._was_ended = False
        has_checkpoints = self._config.resume is not None
        if launch is None or not (has_checkpoints or self._peers.has_nodes):
            return {}
        return {OFFERS_VARIABLE: json.dumps(self._offers if has_checkpoints else None)}

    def must_end(self, processes: JobProcesses, is_training: bool) -> bool:
        """Say whether the command waits in vain for another node."""
        peers, rendezvous = self._peers, self._rendezvous
        if self._config.seat is None:
            return False
        if not peers.has_nodes or peers.is_alone:
            rendezvous.look(processes, is_training=is_training)
        if not peers.has_nodes and rendezvous.place is not None:
            peers.join(replace(rendezvous.place, node=None), self._offers, goes_on=True)
            peers.choose()
        self._was_ended |= peers.has_one_failed() or self._has_waited_too_long
        return self._was_ended

    @property
    def _has_waited_too_long(self) -> bool:
        is_counted = self._patience is not None and self._peers.is_alone
        return is_counted and self._rendezvous.waited > (self._patience or 0.0)

    def settle(
        self,
        result: AttemptResult,
        code: int,
        exits: Sequence[ProcessExit],
        output: bytes,
        has_a_run: bool,
    ) -> tuple[AttemptResult, int] | None:
        """Return what became of the whole job. None if this start has only missed the others."""
        shared = launching.read_hooks(self._launch, "shares") if self._launch else {}
        if shared and result.state != RunState.STOPPED:
            self._shared = json.loads([*shared.values()][-1])
            evidence = ["another node lacks the checkpoint that this one was offered"]
            result = AttemptResult(RunState.DEAD, Finding("unknown", evidence, actor=JOB))
        if not self._peers.has_nodes:
            return result, code
        self._has_seen_others |= not self._peers.is_alone or self._rendezvous.spans_nodes
        may_be_an_effect = self._has_seen_others and not (shared or has_a_run)
        effect = as_an_effect(result, exits, output) if may_be_an_effect else None
        has_a_dead_rank = any(each.code and each.rank is not None for each in exits)
        if self._was_ended and not has_a_dead_rank and result.state != RunState.STOPPED:
            evidence = ["it was ended for the sake of another node"]
            finding = Finding("unknown", evidence, actor=JOB, step=result.finding.step)
            effect = AttemptResult(RunState.DEAD, finding)
        result = effect or result
        if self._peers.is_alone:
            if (alone := self._alone(result, code, is_an_effect=bool(effect))) is None:
                return None
            result, code = alone
        if members := self._peers.report(report_of(result, code, is_an_effect=bool(effect))):
            result, code = of_all_nodes(members, result, code)
            self.step, self._patience = result.finding.step, None
        return result, code

    def _alone(
        self, result: AttemptResult, code: int, *, is_an_effect: bool
    ) -> tuple[AttemptResult, int] | None:
        rendezvous, rejoin = self._rendezvous, timeouts.current.rejoin
        has_missed_them = rendezvous.waited and not rendezvous.is_complete
        is_of_waiting = is_an_effect or result.finding.cause in ("network", "hang")
        if self._patience is None or not (has_missed_them and is_of_waiting):
            self._patience = rejoin if is_an_effect else rejoin + _COLLECTIVE_TIMEOUT
            return result, code
        self._patience -= max(rendezvous.waited, 1.0)
        if self._patience > 0:
            return None
        evidence = [
            "the other nodes have not come back to the rendezvous, so the job has probably been "
            "stopped or has failed there. They share no run folder with this one"
        ]
        return AttemptResult(RunState.FAILED, Finding("node_lost", evidence), reported=True), 1

    def leave(self, result: AttemptResult, code: int) -> None:
        self._peers.leave(report_of(result, code), self.reason)
