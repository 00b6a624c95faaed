"""The watchdog actor. Its state lies in the run folder, and each of its calls may be repeated."""

import asyncio
import os
import threading
import time
import traceback
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

import ray

from raykeep._ray import gcs
from raykeep.memory import amount
from raykeep.probe import attach
from raykeep.probe.processes import age
from raykeep.store.actor_records import ActorRecord, Enrolment, Membership, PulseWriter, pulse_path
from raykeep.store.folder import WATCHDOG, RunFolder
from raykeep.store.mark import finished_steps
from raykeep.store.warnings import Alert, write_alert
from raykeep.timeouts import Timeouts
from raykeep.watchdog.failure_handler import FailureHandler
from raykeep.watchdog.hang_detector import HangDetector
from raykeep.watchdog.pending_actors import PendingActors
from raykeep.watchdog.registry import Registry

_POLL_SECONDS = 0.5
_LONG_POLL_SECONDS = 5.0


class Watchdog:
    def __init__(
        self,
        folder: RunFolder,
        launch: int,
        namespace: str,
        room_timeout: float,
        timeouts: Timeouts,
    ) -> None:
        self._folder = folder
        self._launch = launch
        self._register = Registry(folder, launch, namespace)
        self._finished = False
        self._lock = threading.RLock()
        self._coroner = FailureHandler(self._register, room_timeout, timeouts.back_off)
        self._waiting_room = PendingActors(folder, launch, room_timeout)
        self._lookout = HangDetector(folder, launch, timeouts)
        self._assembled: dict[str, asyncio.Event] = defaultdict(asyncio.Event)
        context = ray.get_runtime_context()
        worker_id = context.get_worker_id()
        pulse = pulse_path(folder, launch, WATCHDOG, worker_id)
        PulseWriter(pulse).between_calls("")
        attach.join(folder, launch, namespace, WATCHDOG, pulse, attach.rays_monitor(), timeouts)
        self.enrol(WATCHDOG, str(context.get_actor_id()), Enrolment())
        self.admit(WATCHDOG, worker_id, os.getpid(), context.get_node_id())
        self.ready(WATCHDOG, worker_id, "read its state from the run folder", 0, age(), {})
        threading.Thread(target=self._poll, name="raykeep-watchdog", daemon=True).start()

    def __repr__(self) -> str:
        """Ray's actor list shows this, and `raykeep panel` finds the cluster's runs by it."""
        return f"{WATCHDOG} of {self._folder.path}" if hasattr(self, "_folder") else WATCHDOG

    def enrol(self, name: str, actor_id: str, enrolment: Enrolment) -> None:
        with self._lock:
            if name not in self._register.actors:
                self._register.add(ActorRecord(name, actor_id, enrolment))
                self._register.save(self._register.actors[name])

    def retire(self, names: list[str]) -> None:
        """The driver is about to end these actors."""
        with self._lock:
            for name in names:
                self._register.remove(name)

    def admit(self, name: str, worker_id: str, pid: int, node_id: str) -> ActorRecord:
        """A new incarnation asks to start. It may if the answer has its id and is not `lost`."""
        with self._lock:
            watched = self._register.actors[name]
            entry = gcs.actor(watched.actor_id)
            is_new = entry and worker_id not in (watched.worker_id, *entry.earlier_worker_ids)
            if entry and is_new and not gcs.worker_exit(worker_id) and not gcs.node_death(node_id):
                if not self._finished:
                    self._coroner.catch_up(watched, entry)
                watched.incarnation = entry.restarts
                watched.admissions += 1
                watched.worker_id, watched.pid, watched.node_id = worker_id, pid, node_id
                watched.ready_at = watched.error = None
                watched.planned_exit, watched.hang, watched.stacks = False, [], ""
                self._register.save(watched)
            return replace(watched)

    async def assemble(
        self, name: str, worker_id: str, master: tuple[str, int] | None
    ) -> Membership | ActorRecord:
        """Waits a while for the rank's peers. If they do not come, the answer is as to `admit`."""
        watched = self._register.actors[name]
        key = str(watched.enrolment.group)
        group = self._register.groups[key]
        with self._lock:
            is_current = watched.worker_id == worker_id and watched.is_alive and not watched.lost
            if is_current:
                group.join(watched, master)
        if is_current and group.has(watched):
            self._assembled.pop(key, asyncio.Event()).set()
        elif not watched.lost:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._assembled[key].wait(), _LONG_POLL_SECONDS)
        with self._lock:
            if watched.worker_id == worker_id and group.has(watched) and group.membership:
                return group.membership
            return replace(watched)

    def ready(
        self,
        name: str,
        worker_id: str,
        done: str,
        memory: int,
        age: float,
        phases: dict[str, float],
    ) -> None:
        """The incarnation is restored. That of a group's last rank ends the group's incidents."""
        with self._lock:
            watched = self._register.actors[name]
            if watched.worker_id == worker_id and watched.is_alive:
                watched.ready_at, watched.was_ever_ready, watched.done = time.time(), True, done
                watched.memory_when_ready, watched.memory_needed = memory, 0
                watched.born_at, watched.phases = watched.ready_at - age, phases
                self._register.save(watched)
                group, fate = self._register.group(watched), self._register.fate(watched)
                if all(each.ready_at for each in fate) and (group is None or group.is_whole()):
                    self._coroner.close(fate, "recovered", _what_was_done(fate))

    def failed(self, name: str, worker_id: str, cause: str, error: str, final: bool) -> None:
        """The incarnation is about to exit, and says why."""
        with self._lock:
            watched = self._register.actors[name]
            if watched.worker_id == worker_id:
                watched.error, watched.error_cause, watched.error_is_final = error, cause, final
                self._register.save(watched)

    def leaves(self, name: str, worker_id: str) -> None:
        """The incarnation is about to exit as the driver asked, which is no incident."""
        with self._lock:
            if (watched := self._register.actors[name]).worker_id == worker_id:
                watched.planned_exit = True
                self._register.save(watched)

    def waits_for_memory(self, name: str, needed: int, room: int) -> None:
        text = (
            f"{name} waits for {amount(needed)} of memory to be restored in; its node has "
            f"{amount(max(room, 0))}. It tries anyway after {self._coroner.memory_timeout:g} s"
        )
        alert = Alert(name, "waiting_for_memory", time.time(), finished_steps(self._folder), text)
        write_alert(self._folder, self._launch, alert)

    def finish(self) -> None:
        """Record the deaths so far. Those that follow are the driver's doing."""
        with self._lock:
            self.look()
            for watched in self._register.actors.values():
                self._coroner.close([watched], "unfinished", "the run ended before it was back")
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
            unplaced, placed = defaultdict(list), []
            for watched in self._register.actors.values():
                if entry := entries.get(watched.actor_id):
                    self._coroner.catch_up(watched, entry)
                    if entry.is_unplaced:
                        unplaced[watched.enrolment.group or watched.name].append((watched, entry))
                    elif watched.is_alive:
                        placed.append(watched)
            for group in self._register.groups.values():
                group.end_survivors()
            self._end_hangs()
            for name, reason in self._waiting_room.update(unplaced, placed).items():
                self._coroner.give_up_waiting(
                    [watched for watched, _ in unplaced[name]], name, reason
                )

    def _end_hangs(self) -> None:
        fates = (
            self._register.fate(w) for w in self._register.actors.values() if not w.enrolment.rank
        )
        for hang, stacks in self._lookout.hangs(fates):
            watched = self._register.actors[hang.actor]
            # Ray ends whichever process the actor has by then.
            entry = gcs.actor(watched.actor_id)
            if entry and entry.restarts == watched.incarnation and not watched.hang:
                watched.hang, watched.stacks = hang.evidence, stacks
                watched.hung_at = time.time() - hang.seconds
                ray.kill(ray.get_actor(watched.name, self._register.namespace), no_restart=False)
                self._register.save(watched)


def _what_was_done(fate: list[ActorRecord]) -> str:
    if not fate[0].enrolment.size:
        return fate[0].done
    # The longest account has any rank's warnings.
    return f"restarted all {len(fate)} ranks; {max((each.done for each in fate), key=len)}"
