"""Deals with each death: whose it was, whether it is an incident, and whether to go on."""

import math
import time
from contextlib import suppress
from dataclasses import replace

import ray

from raykeep._ray import gcs
from raykeep.store.actor_records import ActorRecord, pulse_path, read_pulse, remove_pulse
from raykeep.store.folder import WATCHDOG
from raykeep.store.nodes import exit_path
from raykeep.watchdog import restart_policy
from raykeep.watchdog.evidence import investigate
from raykeep.watchdog.incident_log import IncidentLog
from raykeep.watchdog.rank_group import RankGroup
from raykeep.watchdog.registry import Registry

_DEATHS_OF_A_LOST_ACTOR = 3
_MEMORY_TIMEOUT = 300.0


class FailureHandler:
    def __init__(self, register: Registry, room_timeout: float, back_off: float) -> None:
        self._back_off = back_off
        self._register = register
        self._folder, self._launch = register.folder, register.launch
        self._casebook = IncidentLog(register.folder, register.launch)
        self.memory_timeout = min(room_timeout, _MEMORY_TIMEOUT)

    def catch_up(self, watched: ActorRecord, entry: gcs.ActorEntry) -> None:
        group = self._register.group(watched)
        if group is not None and watched.deaths < entry.restarts and group.is_whole():
            first = _first_to_die(group)
            self._on_death(first, first.worker_id, None)
            group.end_survivors()
        while watched.deaths < entry.restarts:
            self._on_death(watched, entry.worker_of(watched.deaths), None)
        if entry.final_error is not None and watched.lost is None:
            self._on_death(
                watched, entry.worker_id, f"Ray will not restart it: {entry.final_error}"
            )

    def _on_death(self, watched: ActorRecord, worker_id: str | None, refusal: str | None) -> None:
        pulse = pulse_path(self._folder, self._launch, watched.name, watched.worker_id or "")
        if watched.lost is not None:
            # A lost actor's process lives only to answer ActorLost. If it cannot, let Ray answer.
            watched.deaths_since_lost += 1
            if watched.deaths_since_lost == _DEATHS_OF_A_LOST_ACTOR:
                self._end_for_good(watched)
        elif refusal is None and self._was_meant(watched, worker_id):
            if read_pulse(pulse).finished:
                watched.streak = []
        else:
            self._record(watched, worker_id, refusal)
        watched.deaths += 1
        self._register.save(watched)
        for dead in filter(None, {watched.worker_id, worker_id}):  # it may not have been admitted
            remove_pulse(pulse_path(self._folder, self._launch, watched.name, dead))
            if watched.node_id:
                exit_path(self._folder, self._launch, watched.node_id, dead).unlink(missing_ok=True)

    def _was_meant(self, watched: ActorRecord, worker_id: str | None) -> bool:
        group = self._register.group(watched)
        planned = watched.planned_exit and watched.is_alive
        return planned or (group is not None and group.ended_by_us(watched, worker_id))

    def _record(self, watched: ActorRecord, worker_id: str | None, refusal: str | None) -> None:
        group, fate = self._register.group(watched), self._register.fate(watched)
        found = investigate(self._folder, self._launch, watched, worker_id)
        if restart_policy.is_same_shortage(found.incident, watched, time.time()):
            return
        peers = (
            [each.name for each in fate if each is not watched]
            if group and group.is_whole()
            else []
        )
        incident = self._casebook.open(watched, replace(found.incident, peers=peers))
        watched.streak = restart_policy.streak_after(found.death, watched.streak)
        restarts = sum(each.incidents for each in fate)
        if incident.cause in restart_policy.MEMORY_CAUSES:
            watched.memory_needed = restart_policy.memory_to_restore(incident, watched, fate)
            watched.memory_deadline = time.time() + self.memory_timeout
        decision = restart_policy.after_death(
            found.death, watched.streak, restarts, watched.enrolment.max_restarts, self._back_off
        )
        watched.incidents += 1
        if watched.name == WATCHDOG:
            return
        if refusal is not None:
            decision = restart_policy.GiveUp(refusal)
        if isinstance(decision, restart_policy.Restart):
            watched.start_at = time.time() + decision.delay
        else:
            done = f"gave up: {decision.reason}"
            self._give_up(fate, incident.cause, replace(incident, done=done).report(), done)

    def _give_up(self, fate: list[ActorRecord], cause: str, message: str, done: str) -> None:
        self.close(fate, "lost", done)
        for watched in fate:
            watched.lost, watched.lost_cause = message, cause
            self._register.save(watched)

    def give_up_waiting(self, unplaced: list[ActorRecord], name: str, reason: str) -> None:
        fate, done = self._register.fate(unplaced[0]), f"gave up: {reason}"
        if incidents := self._casebook.open_ones(fate):
            last = replace(incidents[-1], done=done)
            self._give_up(fate, last.cause, last.report(), done)
        elif unplaced[0].lost is None:
            self._give_up(fate, "none", f"{name} never started: {reason}", done)
        for watched in unplaced:
            self._end_for_good(watched)

    def _end_for_good(self, watched: ActorRecord) -> None:
        with suppress(ValueError):  # it is gone already
            ray.kill(ray.get_actor(watched.name, self._register.namespace))

    def close(self, fate: list[ActorRecord], outcome: str, done: str) -> None:
        for watched in self._casebook.close(fate, outcome, done):
            self._register.save(watched)


def _first_to_die(group: RankGroup) -> ActorRecord:
    """One whose node is gone has no time of death, and cannot have been killed by the others."""
    entries, ranks = gcs.actors_of_this_job(), group.ranks.values()
    dead = [r for r in ranks if r.actor_id in entries and entries[r.actor_id].restarts > r.deaths]
    exits = {rank.name: gcs.worker_exit(str(rank.worker_id)) for rank in dead}
    return min(dead, key=lambda rank: exit_.time if (exit_ := exits[rank.name]) else -math.inf)
