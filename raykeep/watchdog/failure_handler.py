"""Handles each death: finds whose it was, records an incident, and restarts or gives up."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace

import ray

from raykeep._ray import gcs
from raykeep.context import Launch
from raykeep.diagnose.causes import MAY_PASS
from raykeep.history.request import Request, describe_going_back, read_request, write_request
from raykeep.rules import restart_policy
from raykeep.store.actor_records import ActorRecord
from raykeep.store.folder import WATCHDOG
from raykeep.store.incidents import Incident, incident_paths, read_incidents
from raykeep.store.mark import finished_steps
from raykeep.store.pulse import REPLAYING, read_pulse, remove_pulse
from raykeep.store.states import Check, IncidentOutcome
from raykeep.util.log import ignoring
from raykeep.watchdog.evidence import investigate
from raykeep.watchdog.incident_log import IncidentLog
from raykeep.watchdog.rank_group import RankGroup
from raykeep.watchdog.registry import Registry

logger = logging.getLogger(__name__)

_DEATHS_OF_A_LOST_ACTOR = 3
_MEMORY_TIMEOUT = 300.0


class FailureHandler:
    def __init__(
        self,
        launch: Launch,
        registry: Registry,
        room_timeout: float,
        on_incident: Callable[[Incident], None],
    ) -> None:
        self._announce = on_incident
        self._launch = launch
        self._registry = registry
        self._incidents = IncidentLog(launch, registry)
        self.memory_timeout = min(room_timeout, _MEMORY_TIMEOUT)

    def catch_up(self, actor: ActorRecord, entry: gcs.ActorEntry) -> None:
        """Handle the deaths that Ray's `entry` counts and the actor's record does not yet."""
        group, failures = self._registry.group_of(actor), actor.failures
        if group is not None and failures.deaths < entry.restarts and group.is_whole():
            first = _first_to_die(group)
            self._on_death(first, first.process.worker_id, None)
            group.kill_survivors()
        while failures.deaths < entry.restarts:
            self._on_death(actor, entry.worker_of(failures.deaths), None)
        if entry.final_error is not None and failures.lost is None:
            self._on_death(actor, entry.worker_id, f"Ray will not restart it: {entry.final_error}")

    def on_ready(self, actor: ActorRecord) -> None:
        """Save a recovered actor's record, and close its incidents if its peers are ready too."""
        actor.failures.memory_needed = 0
        self._registry.save(actor)
        group, ranks = self._registry.group_of(actor), self._registry.ranks_of(actor)
        if all(each.process.ready_at for each in ranks) and (group is None or group.is_whole()):
            check = Check.worst(each.process.check for each in ranks)
            done = _what_was_done(ranks, check)
            self._incidents.close(ranks, IncidentOutcome.RECOVERED, done, check)

    def on_divergence(self, actor: ActorRecord, reason: str) -> None:
        """Give up on an actor whose recovery cannot be trusted, and send the job to a snapshot."""
        ranks = self._registry.ranks_of(actor)
        if actor.failures.lost is not None:
            return
        plan, steps_lost = self._ask_to_go_back(actor, reason)
        done, incidents = f"gave up: {reason}. {plan}", self._incidents.open_incidents(ranks)
        cause, message = "exception", f"{actor.name} could not be restarted; {done}"
        if incidents:
            last = replace(incidents[-1], done=done, check=Check.DIFFERS)
            cause, message = last.cause, last.report()
        self._incidents.close(ranks, IncidentOutcome.LOST, done, Check.DIFFERS, steps_lost)
        self._give_up(ranks, cause, message, done)

    def _ask_to_go_back(self, actor: ActorRecord, reason: str) -> tuple[str, int]:
        """Return what the next launch will do, and how many steps that loses."""
        folder, finished = self._launch.folder, finished_steps(self._launch.folder)
        request = read_request(folder)
        if request is None or request.launch != self._launch.number:
            request = Request.after_failure(self._launch.number, actor.name, finished + 1, reason)
            write_request(folder, request)
        if not finished:
            return "The same command starts the job over, as no step is finished", 0
        if (snapshot := request.snapshot(folder)) is None:
            return "The job has no snapshot to go back to", 0
        going_back = describe_going_back(finished, snapshot)
        return f"The same command takes the job back to {going_back}", finished - snapshot.step

    def on_move(self, actor: ActorRecord, reason: str) -> None:
        """Give up on an actor in this launch, so that the next one places it elsewhere."""
        ranks, done = self._registry.ranks_of(actor), f"ended the launch, as {reason}"
        incidents = self._incidents.pass_to_next_launch(ranks, done)
        cause, message = "none", f"{actor.name} must move: {done}"
        if incidents:
            cause, message = incidents[-1].cause, incidents[-1].report()
        self._give_up(ranks, cause, message, done)

    def on_run_end(self) -> None:
        done = "the run ended before it was back"
        for actor in self._registry.actors.values():
            self._incidents.close([actor], IncidentOutcome.UNFINISHED, done)

    def on_no_capacity(self, unplaced: list[ActorRecord], name: str, reason: str) -> None:
        """Give up on a lone actor or a group that has waited too long for a node."""
        ranks, done = self._registry.ranks_of(unplaced[0]), f"gave up: {reason}"
        if incidents := self._incidents.open_incidents(ranks):
            last = replace(incidents[-1], done=done)
            self._give_up(ranks, last.cause, last.report(), done)
        elif unplaced[0].failures.lost is None:
            self._give_up(ranks, "none", f"{name} never started: {reason}", done)
        for actor in unplaced:
            self._kill_for_good(actor)

    def _on_death(self, actor: ActorRecord, worker_id: str | None, refusal: str | None) -> None:
        """Count one death. `refusal` says why Ray will not restart the actor, if it will not."""
        watch = self._launch.watch
        process, failures = actor.process, actor.failures
        if failures.lost is not None:
            # A lost actor's process lives only to answer ActorLost. If it cannot, let Ray answer.
            failures.deaths_since_lost += 1
            if failures.deaths_since_lost == _DEATHS_OF_A_LOST_ACTOR:
                self._kill_for_good(actor)
        elif refusal is None and self._was_expected(actor, worker_id):
            if read_pulse(watch.pulse(actor.name, process.worker_id or "")).finished:
                failures.streak = []
        else:
            self._on_incident(actor, worker_id, refusal)
        failures.deaths += 1
        self._registry.save(actor)
        for dead in filter(None, {process.worker_id, worker_id}):  # it may not have been admitted
            remove_pulse(watch.pulse(actor.name, dead))
            if process.node_id:
                watch.exit_report(process.node_id, dead).unlink(missing_ok=True)

    def _was_expected(self, actor: ActorRecord, worker_id: str | None) -> bool:
        """Say whether the driver asked for this exit, or it only follows from a peer's death."""
        group = self._registry.group_of(actor)
        planned = actor.process.planned_exit and actor.is_alive
        return planned or (group is not None and group.died_of_a_peer(actor, worker_id))

    def _on_incident(self, actor: ActorRecord, worker_id: str | None, refusal: str | None) -> None:
        group, ranks = self._registry.group_of(actor), self._registry.ranks_of(actor)
        found, death = investigate(self._launch, actor, worker_id)
        logger.info("%s", found.headline())
        if restart_policy.is_same_shortage(found, actor, time.time()):
            return
        peers = []
        if group is not None and group.is_whole():
            peers = [each.name for each in ranks if each is not actor]
        # An error in a recovery has the usual tries, as another actor may be in its way.
        is_retried = actor.enrolment.retry_errors and found.cause in MAY_PASS
        end = None
        if is_retried and death.seconds_ready:
            found, end = self._after_an_error(found, ranks)
        incident = self._incidents.open(actor, replace(found, peers=peers))
        self._announce(incident)

        failures, restarts = actor.failures, sum(each.failures.incidents for each in ranks)
        failures.streak = restart_policy.streak_after(death, failures.streak)
        if incident.cause in restart_policy.MEMORY_CAUSES:
            failures.memory_needed = restart_policy.memory_to_restore(incident, actor, ranks)
            failures.memory_deadline = time.time() + self.memory_timeout
        failures.incidents += 1
        if actor.name == WATCHDOG:
            return

        limits = actor.enrolment.max_restarts, self._launch.timeouts.back_off
        decision = end or restart_policy.after_death(death, failures.streak, restarts, *limits)
        if refusal is not None:
            decision = restart_policy.GiveUp(refusal)
        logger.info("decided for %s: %s", actor.name, decision)
        if isinstance(decision, restart_policy.Restart):
            pause = self._launch.timeouts.service if incident.cause == "service" else 0.0
            failures.start_at = time.time() + max(decision.delay, pause)
        else:
            done = f"gave up: {decision.reason}"
            if incident.doing == REPLAYING and len(failures.streak) > 1:  # as a resume would
                done += f". {self._ask_to_go_back(actor, 'its replay kept dying')[0]}"
            self._give_up(ranks, incident.cause, replace(incident, done=done).report(), done)

    def _after_an_error(
        self, found: Incident, ranks: list[ActorRecord]
    ) -> tuple[Incident, restart_policy.GiveUp | None]:
        """Return the incident, with both tries if it is the second, and why it gets no other."""
        names = {each.name for each in ranks}
        incidents = read_incidents(incident_paths(self._launch.folder, self._launch.number))
        first = restart_policy.first_try_of(found, [e for e in incidents if e.actor in names])
        if first is not None:
            tries = ((each.time, each.evidence[0]) for each in (first, found))
            found = replace(found, evidence=restart_policy.both_tries(*tries))
        return found, restart_policy.after_an_error(found, first)

    def _give_up(self, ranks: list[ActorRecord], cause: str, message: str, done: str) -> None:
        self._incidents.close(ranks, IncidentOutcome.LOST, done)
        for actor in ranks:
            actor.failures.lost, actor.failures.lost_cause = message, cause
            self._registry.save(actor)

    def _kill_for_good(self, actor: ActorRecord) -> None:
        with ignoring(ValueError):  # it is gone already
            ray.kill(ray.get_actor(actor.name, self._launch.namespace))


def _first_to_die(group: RankGroup) -> ActorRecord:
    """Find the rank to blame. One whose node is gone has no time of death, and comes first."""
    entries = gcs.actors_of_this_job()

    def is_dead(rank: ActorRecord) -> bool:
        return rank.actor_id in entries and entries[rank.actor_id].restarts > rank.failures.deaths

    def time_of_death(rank: ActorRecord) -> float:
        exit_ = gcs.worker_exit(str(rank.process.worker_id))
        return exit_.time if exit_ else -math.inf

    return min(filter(is_dead, group.ranks.values()), key=time_of_death)


def _what_was_done(ranks: list[ActorRecord], check: Check | None) -> str:
    if not ranks[0].enrolment.size:
        return ranks[0].process.done
    # The longest summary has any rank's warnings.
    longest = max((each.process.done for each in ranks if each.process.check == check), key=len)
    return f"restarted all {len(ranks)} ranks; {longest}"
