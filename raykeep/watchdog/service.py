"""Defines the watchdog actor, which admits each new process and polls Ray for deaths.

Its state is in the run folder and each of its calls may be repeated, so it can die like any actor.
"""

import asyncio
import logging
import os
import threading
import time
from collections import defaultdict
from copy import deepcopy

import ray

from raykeep._ray import gcs, runtime
from raykeep.context import Launch
from raykeep.probe.attach import attach
from raykeep.probe.processes import age
from raykeep.redaction import known
from raykeep.rules.hangs import Hang
from raykeep.store.actor_records import ActorRecord, Enrolment, Membership
from raykeep.store.folder import WATCHDOG
from raykeep.store.pulse import PulseWriter
from raykeep.store.states import Check
from raykeep.util import log
from raykeep.util.memory import amount
from raykeep.util.periodic import Periodic
from raykeep.watchdog.bad_nodes import BadNodes
from raykeep.watchdog.failure_handler import FailureHandler
from raykeep.watchdog.hang_detector import HangDetector
from raykeep.watchdog.pending_actors import PendingActors
from raykeep.watchdog.registry import Registry
from raykeep.watchdog.relay import Relay

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_LONG_POLL_SECONDS = 5.0


class Watchdog(Relay):
    def __init__(self, launch: Launch, room_timeout: float) -> None:
        super().__init__()
        log.configure(launch.log_level)
        known.adopt(launch.secrets)
        self._launch = launch
        self._registry = Registry(launch)
        self._finished = False
        self._retired: set[str] = set()  # whose own process may yet ask to be watched
        self._lock = threading.RLock()
        self._bad_nodes = BadNodes(launch, self._registry, room_timeout)
        self._failures = FailureHandler(
            launch, self._registry, room_timeout, self._bad_nodes.on_incident
        )
        self._pending = PendingActors(launch, room_timeout)
        self._hangs = HangDetector(launch, self._registry)
        self._all_joined: dict[str, asyncio.Event] = defaultdict(asyncio.Event)  # by group

        worker = ray.get_runtime_context()
        worker_id = worker.get_worker_id()
        pulse = launch.watch.pulse(WATCHDOG, worker_id)
        self._pulse, self._loop = PulseWriter(pulse), asyncio.get_event_loop()
        self._pulse.between_calls("")
        monitor = runtime.memory_monitor()
        attach(launch, WATCHDOG, pulse, monitor, call_timeout=launch.timeouts.stalled)
        self.enrol(WATCHDOG, str(worker.get_actor_id()), Enrolment())
        self.admit(
            WATCHDOG, worker_id, os.getpid(), worker.get_node_id(), [], runtime.stderr_path()
        )
        self.report_ready(WATCHDOG, worker_id, "read its state from the run folder", 0, age(), {})
        self._pulse.beat()  # or a first poll that never ends would go unseen
        # After an error, such as a full disk, what was not recorded is found again.
        Periodic("the watchdog's poll", _POLL_SECONDS, self._turn).start()

    def _turn(self) -> None:
        """Poll, and beat from the event loop, so that the pulse stops if either is stuck."""
        try:
            self.poll()
        finally:
            self._loop.call_soon_threadsafe(self._pulse.beat)

    def __repr__(self) -> str:
        """Name the run folder, by which `raykeep panel` finds a cluster's runs in Ray's list."""
        return f"{WATCHDOG} of {self._launch.folder.path}" if hasattr(self, "_launch") else WATCHDOG

    def enrol(self, name: str, actor_id: str, enrolment: Enrolment) -> None:
        """Begin to watch an actor. The driver and the actor both call this; the first counts."""
        with self._lock:
            if name not in self._registry.actors and name not in self._retired:
                self._registry.add(actor := ActorRecord(name, actor_id, enrolment))
                self._registry.save(actor)

    def retire(self, names: list[str]) -> None:
        """Stop watching actors that the driver is about to kill."""
        with self._lock:
            self._retired.update(names)
            for name in names:
                self._registry.remove(name)

    def admit(
        self, name: str, worker_id: str, pid: int, node_id: str, gpus: list[str], log_path: str
    ) -> ActorRecord:
        """Answer a new process. It may start if the answer has its worker id and is not `lost`."""
        with self._lock:
            actor = self._registry.actors[name]
            entry, process = gcs.actor(actor.actor_id), actor.process
            is_new = entry and worker_id not in (process.worker_id, *entry.earlier_worker_ids)
            if entry and is_new and not gcs.worker_exit(worker_id) and not gcs.node_death(node_id):
                if not self._finished:
                    self._failures.catch_up(actor, entry)
                process.incarnation = entry.restarts
                process.admissions += 1
                process.worker_id, process.pid, process.node_id = worker_id, pid, node_id
                process.ready_at = process.error = None
                process.gpus, process.planned_exit = gpus, False
                process.log_file = os.path.basename(log_path)
                self._hangs.on_new_process(actor)
                if reason := self._bad_nodes.on_new_process(actor, entry):
                    self._failures.on_move(actor, reason)
                self._registry.save(actor)
                logger.info("admitted %s as process %d on node %s", name, pid, node_id[:8])
            return deepcopy(actor)

    async def join_rendezvous(
        self, name: str, worker_id: str, master: tuple[str, int] | None
    ) -> Membership | ActorRecord:
        """Wait a while for the rank's peers. If they do not come, answer as `admit` does."""
        actor = self._registry.actors[name]
        key = str(actor.enrolment.group)
        group = self._registry.groups[key]
        with self._lock:
            is_current = actor.process.worker_id == worker_id and actor.is_alive
            if is_current := is_current and not actor.failures.lost:
                group.join(actor, master)
        if is_current and group.has(actor):
            self._all_joined.pop(key, asyncio.Event()).set()
        elif not actor.failures.lost:
            with log.ignoring(asyncio.TimeoutError):
                await asyncio.wait_for(self._all_joined[key].wait(), _LONG_POLL_SECONDS)
        with self._lock:
            if actor.process.worker_id == worker_id and group.has(actor) and group.membership:
                return group.membership
            if logger.isEnabledFor(logging.INFO):  # or each waiting rank would go through them all
                logger.info("%s still waits for %s", name, ", ".join(group.missing()))
            return deepcopy(actor)

    def report_ready(
        self,
        name: str,
        worker_id: str,
        done: str,
        memory: int,
        age: float,
        phases: dict[str, float],
        check: Check | None = None,
    ) -> None:
        """Note that a process has been built or recovered, and takes calls."""
        with self._lock:
            actor = self._registry.actors[name]
            if (process := actor.process).worker_id == worker_id and actor.is_alive:
                process.ready_at, process.was_ever_ready, process.done = time.time(), True, done
                process.born_at, process.phases = process.ready_at - age, phases
                process.memory_when_ready, process.check = memory, check
                self._failures.on_ready(actor)

    def report_error(self, name: str, worker_id: str, cause: str, error: str, final: bool) -> None:
        """Note why a process is about to exit."""
        with self._lock:
            actor = self._registry.actors[name]
            if (process := actor.process).worker_id == worker_id:
                process.error, process.error_cause, process.error_is_final = error, cause, final
                self._registry.save(actor)

    def report_divergence(self, name: str, worker_id: str, reason: str) -> None:
        """Give up on an actor whose process cannot recover the state that died."""
        with self._lock:
            if (actor := self._registry.actors[name]).process.worker_id == worker_id:
                self._failures.on_divergence(actor, reason)

    def report_planned_exit(self, name: str, worker_id: str) -> None:
        """Note that a process is about to exit as the driver asked, which is no incident."""
        with self._lock:
            actor = self._registry.actors[name]
            if actor.process.worker_id == worker_id:
                actor.process.planned_exit = True
                self._registry.save(actor)

    def report_memory_wait(self, name: str, needed: int, headroom: int) -> None:
        """Warn that a new process waits for memory before it recovers."""
        text = (
            f"{name} waits for {amount(needed)} of memory to be restored in; its node has "
            f"{amount(max(headroom, 0))}. It tries anyway after {self._failures.memory_timeout:g} s"
        )
        self._launch.warn(name, "waiting_for_memory", text)

    def end_a_hang(self, hang: Hang, worker_id: str, stacks: str) -> None:
        """Restart an actor that the driver has found stuck, if that is still its process."""
        with self._lock:
            actor = self._registry.actors.get(hang.actor)
            if actor and actor.process.worker_id == worker_id and not self._finished:
                self._hangs.restart(hang, stacks)

    async def avoid_bad_nodes(self) -> None:
        """Return when no new actor can be put where an earlier launch had repeated faults."""
        with self._lock:
            self._bad_nodes.avoid_known_ones()
        while not self._bad_nodes.holds.is_settled:
            await asyncio.sleep(0.1)

    def finish(self) -> None:
        """Record the deaths so far. Those that follow are the driver's doing."""
        with self._lock:
            self.poll()
            self._failures.on_run_end()
            self._finished = True
        self.close_relay()

    def poll(self) -> None:
        """Look for deaths, hangs and actors that have no node."""
        with self._lock:
            if self._finished:
                return
            entries = gcs.actors_of_this_job()
            unplaced, placed = defaultdict(list), []
            for actor in self._registry.actors.values():
                if entry := entries.get(actor.actor_id):
                    self._failures.catch_up(actor, entry)
                    if entry.is_unplaced:
                        unplaced[actor.enrolment.group or actor.name].append((actor, entry))
                    elif actor.is_alive:
                        placed.append(actor)
            for group in self._registry.groups.values():
                group.kill_survivors()
            self._hangs.poll()
            self._bad_nodes.poll(is_an_actor_waiting=bool(unplaced))
            for name, reason in self._pending.update(unplaced, placed).items():
                self._failures.on_no_capacity([actor for actor, _ in unplaced[name]], name, reason)
