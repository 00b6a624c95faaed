"""The watchdog actor. Its state lies in the run folder, and each of its calls may be repeated."""

import asyncio
import math
import os
import threading
import time
import traceback
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

import ray

from raykeep.store.folder import WATCHDOG, RunFolder
from raykeep.store.processes import (
    Assembly,
    Enrolment,
    PulseWriter,
    Watched,
    pulse_path,
    read_pulse,
    read_watched,
    sigterm_path,
    watched_path,
    write_watched,
)
from raykeep.watch import gcs, policy
from raykeep.watch.casebook import Casebook
from raykeep.watch.deaths import investigate
from raykeep.watch.groups import Group
from raykeep.watch.wait_status import ExitWatch
from raykeep.watch.waits import WaitingRoom

_POLL_SECONDS = 0.25
_LONG_POLL_SECONDS = 5.0
_DEATHS_OF_A_LOST_ACTOR = 3


class Watchdog:
    def __init__(self, folder: RunFolder, launch: int, namespace: str, room_timeout: float) -> None:
        self._folder = folder
        self._launch = launch
        self._namespace = namespace
        self._finished = False
        self._lock = threading.RLock()
        self._casebook = Casebook(folder, launch)
        self._waiting_room = WaitingRoom(folder, launch, room_timeout)
        self._actors: dict[str, Watched] = {}
        self._groups: dict[str, Group] = {}
        self._assembled: dict[str, asyncio.Event] = defaultdict(asyncio.Event)
        for watched in read_watched(folder, launch):
            self._add(watched)
        self._exit_watches: dict[str, ExitWatch] = {}
        context = ray.get_runtime_context()
        self._node_id = context.get_node_id()
        worker_id = context.get_worker_id()
        PulseWriter(pulse_path(folder, launch, WATCHDOG, worker_id)).between_calls("")
        self.enrol(WATCHDOG, str(context.get_actor_id()), Enrolment())
        self.admit(WATCHDOG, worker_id, os.getpid(), self._node_id)
        self.ready(WATCHDOG, worker_id, "read its state from the run folder")
        for watched in self._actors.values():
            self._watch_exit(watched)
        threading.Thread(target=self._poll, name="raykeep-watchdog", daemon=True).start()

    def enrol(self, name: str, actor_id: str, enrolment: Enrolment) -> None:
        with self._lock:
            if name not in self._actors:
                self._add(Watched(name, actor_id, enrolment))
                self._save(self._actors[name])

    def retire(self, names: list[str]) -> None:
        """The driver is about to end these actors."""
        with self._lock:
            for name in names:
                if watched := self._actors.pop(name, None):
                    self._groups.pop(watched.enrolment.group or "", None)
                watched_path(self._folder, self._launch, name).unlink(missing_ok=True)

    def admit(self, name: str, worker_id: str, pid: int, node_id: str) -> Watched:
        """A new incarnation asks to start. It may if the answer has its id and is not `lost`."""
        with self._lock:
            watched = self._actors[name]
            entry = gcs.actor(watched.actor_id)
            is_new = entry and worker_id not in (watched.worker_id, *entry.earlier_worker_ids)
            if entry and is_new and not gcs.worker_exit(worker_id) and not gcs.node_death(node_id):
                self._catch_up(watched, entry)
                watched.incarnation = entry.restarts
                watched.admissions += 1
                watched.worker_id, watched.pid, watched.node_id = worker_id, pid, node_id
                watched.ready_at = watched.error = None
                self._watch_exit(watched)
                self._save(watched)
            return replace(watched)

    async def assemble(
        self, name: str, worker_id: str, master: tuple[str, int] | None
    ) -> Assembly | Watched:
        """Waits a while for the rank's peers. If they do not come, the answer is as to `admit`."""
        watched = self._actors[name]
        key = str(watched.enrolment.group)
        group = self._groups[key]
        with self._lock:
            is_current = watched.worker_id == worker_id and watched.is_alive and not watched.lost
            if is_current:
                group.join(watched, master)
        if is_current and group.has(watched):
            self._assembled.pop(key, asyncio.Event()).set()
        elif not watched.lost:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._assembled[key].wait(), _LONG_POLL_SECONDS)
        with self._lock:
            if watched.worker_id == worker_id and group.has(watched) and group.assembly:
                return group.assembly
            return replace(watched)

    def ready(self, name: str, worker_id: str, done: str) -> None:
        """The incarnation is restored. That of a group's last rank ends the group's incidents."""
        with self._lock:
            watched = self._actors[name]
            if watched.worker_id == worker_id and watched.is_alive:
                watched.ready_at, watched.was_ever_ready, watched.done = time.time(), True, done
                self._save(watched)
                group, fate = self._group(watched), self._fate(watched)
                if all(each.ready_at for each in fate) and (group is None or group.is_whole()):
                    self._close(fate, "recovered", _what_was_done(fate))

    def failed(self, name: str, worker_id: str, cause: str, error: str, final: bool) -> None:
        """The incarnation is about to exit, and says why."""
        with self._lock:
            watched = self._actors[name]
            if watched.worker_id == worker_id:
                watched.error, watched.error_cause, watched.error_is_final = error, cause, final
                self._save(watched)

    def finish(self) -> None:
        """Record the deaths so far. Those that follow are the driver's doing."""
        with self._lock:
            self.look()
            for watched in self._actors.values():
                self._close([watched], "unfinished", "the run ended before it was back")
            self._finished = True

    def _poll(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            try:
                self.look()
            except Exception:  # a full disk, say: what was not recorded is found again
                traceback.print_exc()
                time.sleep(5)

    def look(self) -> None:
        with self._lock:
            if self._finished:
                return
            entries = gcs.actors_of_this_job()
            unplaced = defaultdict(list)
            for watched in self._actors.values():
                if entry := entries.get(watched.actor_id):
                    self._catch_up(watched, entry)
                    if entry.is_unplaced:
                        unplaced[watched.enrolment.group or watched.name].append((watched, entry))
            for group in self._groups.values():
                group.end_survivors()
            for name, reason in self._waiting_room.update(unplaced).items():
                self._give_up_waiting([watched for watched, _ in unplaced[name]], name, reason)

    def _add(self, watched: Watched) -> None:
        self._actors[watched.name] = watched
        if (name := watched.enrolment.group) is not None:
            if name not in self._groups:
                self._groups[name] = Group(self._folder, self._launch, self._namespace, name)
            self._groups[name].ranks[watched.enrolment.rank] = watched

    def _group(self, watched: Watched) -> Group | None:
        return self._groups.get(watched.enrolment.group or "")

    def _fate(self, watched: Watched) -> list[Watched]:
        """The actors that live and die with this one."""
        return list(group.ranks.values()) if (group := self._group(watched)) else [watched]

    def _catch_up(self, watched: Watched, entry: gcs.ActorEntry) -> None:
        if self._finished:
            return
        group = self._group(watched)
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

    def _on_death(self, watched: Watched, worker_id: str | None, refusal: str | None) -> None:
        group = self._group(watched)
        pulse = pulse_path(self._folder, self._launch, watched.name, watched.worker_id or "")
        if watched.lost is not None:
            # A lost actor's process lives only to answer ActorLost. If it cannot, let Ray answer.
            watched.deaths_since_lost += 1
            if watched.deaths_since_lost == _DEATHS_OF_A_LOST_ACTOR:
                self._end_for_good(watched)
        elif refusal is None and group is not None and group.ended_by_us(watched, worker_id):
            if read_pulse(pulse).finished:
                watched.streak = []
        else:
            self._record(watched, worker_id, refusal)
        watched.deaths += 1
        self._save(watched)
        pulse.unlink(missing_ok=True)
        sigterm_path(pulse).unlink(missing_ok=True)

    def _record(self, watched: Watched, worker_id: str | None, refusal: str | None) -> None:
        watch, group, fate = (
            self._exit_watches.get(watched.name),
            self._group(watched),
            self._fate(watched),
        )
        found = investigate(self._folder, self._launch, watched, worker_id, watch)
        peers = (
            [each.name for each in fate if each is not watched]
            if group and group.is_whole()
            else []
        )
        incident = self._casebook.open(watched, replace(found.incident, peers=peers))
        watched.streak = policy.streak_after(found.death, watched.streak)
        restarts = sum(each.incidents for each in fate)
        decision = policy.after_death(
            found.death, watched.streak, restarts, watched.enrolment.max_restarts
        )
        watched.incidents += 1
        if watched.name == WATCHDOG:
            return
        if refusal is not None:
            decision = policy.GiveUp(refusal)
        if isinstance(decision, policy.Restart):
            watched.start_at = time.time() + decision.delay
        else:
            done = f"gave up: {decision.reason}"
            self._give_up(fate, incident.cause, replace(incident, done=done).report(), done)

    def _give_up(self, fate: list[Watched], cause: str, message: str, done: str) -> None:
        self._close(fate, "lost", done)
        for watched in fate:
            watched.lost, watched.lost_cause = message, cause
            self._save(watched)

    def _give_up_waiting(self, unplaced: list[Watched], name: str, reason: str) -> None:
        fate, done = self._fate(unplaced[0]), f"gave up: {reason}"
        if incidents := self._casebook.open_ones(fate):
            last = replace(incidents[-1], done=done)
            self._give_up(fate, last.cause, last.report(), done)
        elif unplaced[0].lost is None:
            self._give_up(fate, "none", f"{name} never started: {reason}", done)
        for watched in unplaced:
            self._end_for_good(watched)

    def _end_for_good(self, watched: Watched) -> None:
        with suppress(ValueError):  # it is gone already
            ray.kill(ray.get_actor(watched.name, self._namespace))

    def _close(self, fate: list[Watched], outcome: str, done: str) -> None:
        for watched in self._casebook.close(fate, outcome, done):
            self._save(watched)

    def _watch_exit(self, watched: Watched) -> None:
        if old := self._exit_watches.pop(watched.name, None):
            old.close()
        if watched.pid is not None and watched.node_id == self._node_id:
            self._exit_watches[watched.name] = ExitWatch(watched.pid)

    def _save(self, watched: Watched) -> None:
        write_watched(self._folder, self._launch, watched)


def _first_to_die(group: Group) -> Watched:
    """One whose node is gone has no time of death, and cannot have been killed by the others."""
    entries, ranks = gcs.actors_of_this_job(), group.ranks.values()
    dead = [r for r in ranks if r.actor_id in entries and entries[r.actor_id].restarts > r.deaths]
    exits = {rank.name: gcs.worker_exit(str(rank.worker_id)) for rank in dead}
    return min(dead, key=lambda rank: exit_.time if (exit_ := exits[rank.name]) else -math.inf)


def _what_was_done(fate: list[Watched]) -> str:
    if not fate[0].enrolment.size:
        return fate[0].done
    # The longest account has any rank's warnings.
    return f"restarted all {len(fate)} ranks; {max((each.done for each in fate), key=len)}"
