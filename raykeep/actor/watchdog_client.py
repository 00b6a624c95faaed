"""One process's dealings with the watchdog: leave to start, its group's rendezvous, its end."""

import asyncio
import os
import socket
import sys
import time
import traceback
from contextlib import suppress
from functools import partial
from typing import NoReturn

import ray

from raykeep import disk, memory
from raykeep.actor.control import MemoryUsage
from raykeep.actor.parts import Process
from raykeep.context import Launch
from raykeep.diagnose.errors import cause_of_exception
from raykeep.distributed.coordinator import Coordinator, RankFailed
from raykeep.distributed.identity import ActorIdentity
from raykeep.distributed.peers import CallAbandoned, Peers, wait_to_be_killed
from raykeep.distributed.rendezvous import Rendezvous
from raykeep.errors import ActorLost, RaykeepError
from raykeep.probe import attach
from raykeep.probe.client import ProbeClient
from raykeep.probe.processes import age
from raykeep.store.actor_records import (
    PHASES,
    WAITING_FOR_MEMORY,
    ActorRecord,
    Enrolment,
    Membership,
    PulseWriter,
    pulse_path,
)
from raykeep.store.folder import WATCHDOG
from raykeep.store.lease import Fenced, Lease

_LONGEST_BACK_OFF = 30.0


class WatchdogClient:
    _entry: ActorRecord
    _rendezvous: Rendezvous
    _assembly: Membership
    _link: ProbeClient
    _monitor: memory.Monitor | None

    def __init__(self, launch: Launch, identity: ActorIdentity, enrolment: Enrolment) -> None:
        self._launch = launch
        self._identity = identity
        self._enrolment = enrolment
        self._lease: Lease | None = None
        self._pulse: PulseWriter | None = None
        self.peers: Peers | None = None

    async def ask(self) -> None:
        """Returns when this process may start, which a rank may once all its peers are there."""
        launch, label, context = self._launch, self._identity.label, ray.get_runtime_context()
        self._me = label, context.get_worker_id()
        self._node_id = context.get_node_id()
        self._watchdog = ray.get_actor(WATCHDOG, launch.namespace)
        # The probe comes first, so that it sees the death of any process that `status` has shown.
        if disk.exists(launch.folder.watch(launch.number)):
            pulse = pulse_path(launch.folder, launch.number, *self._me)
            self._pulse = PulseWriter(pulse)
            self._monitor = attach.rays_monitor()
            where = launch.folder, launch.number, launch.namespace
            self._link = attach.join(
                *where, label, pulse, self._monitor, launch.timeouts, self._enrolment.call_timeout
            )
        await self._watchdog.enrol.remote(label, context.get_actor_id(), self._enrolment)
        self._entry = await self._watchdog.admit.remote(*self._me, os.getpid(), self._node_id)
        self._heed(self._entry)
        if self._pulse is not None:
            await self._wait_for_memory(self._pulse)
        await asyncio.sleep(min(self._entry.start_at - time.time(), _LONGEST_BACK_OFF))
        if self._identity.size:
            self._rendezvous = Rendezvous(self._identity)
            ask = partial(self._watchdog.assemble.remote, *self._me, self._rendezvous.master)
            while not isinstance(answer := await ask(), Membership):
                self._heed(answer)
            self._assembly = answer
            self.peers = Peers(launch, self._identity, answer.workers[0])
            if self._pulse is not None:
                self._link.collectives = self.peers.collectives

    async def _wait_for_memory(self, pulse: PulseWriter) -> None:
        """After a kill for memory, a restore into a full node would only be killed again."""
        needed = self._entry.memory_needed and max(self._entry.memory_needed - self.usage().size, 1)
        if not needed or (room := self.usage().room) >= needed:
            return
        await self._watchdog.waits_for_memory.remote(self._me[0], needed, room)
        with pulse.meanwhile(WAITING_FOR_MEMORY):
            while self.usage().room < needed and time.time() < self._entry.memory_deadline:
                await asyncio.sleep(0.2)

    def usage(self) -> MemoryUsage:
        size = memory.anonymous(os.getpid()) + self._link.children_memory
        return MemoryUsage(self._me[1], self._node_id, size, memory.of_node(self._monitor).room)

    def restart(self, worker_id: str) -> None:
        """The next process gets this call again, and answers it."""
        if worker_id == self._me[1]:
            ray.get(self._watchdog.leaves.remote(*self._me))
            _exit(0)

    def _heed(self, entry: ActorRecord) -> None:
        if entry.lost is not None:
            raise ActorLost(entry.name, str(entry.lost_cause), entry.lost)
        if entry.worker_id != self._me[1]:
            os._exit(1)  # Ray has given up on this process, and started another

    def take_seat(self) -> Process:
        launch, identity = self._launch, self._identity
        if self._pulse is None:
            raise RaykeepError(
                f"its node, {socket.gethostname()}, does not see the run folder "
                f"{launch.folder.path}; mount it there at the same path"
            )
        self._lease = Lease.for_actor(
            launch.folder, launch.number, identity.label, self._entry.admissions
        )
        coordinator = Coordinator()
        if self.peers is not None:
            coordinator = self.peers.coordinator = self._rendezvous.join(self._assembly)
        several_nodes = launch.several_nodes or self._node_id != launch.driver_node
        return Process(
            launch, identity, self._lease, self._pulse, coordinator, self.peers, several_nodes
        )

    async def ready(self, done: str) -> None:
        assert self._pulse is not None
        phases = {name: self._pulse.seconds[doing] for name, doing in PHASES.items()}
        await self._watchdog.ready.remote(*self._me, done, self.usage().size, age(), phases)

    def fail(self, error: BaseException) -> NoReturn:
        """The object may now be ahead of its journal, so only a new process can go on."""
        try:
            if isinstance(error, Fenced) or (self._lease and not self._lease.is_held()):
                os._exit(1)
            if isinstance(error, RankFailed):
                wait_to_be_killed()  # that rank reports it
            if self.peers is not None:
                with suppress(Exception):
                    self.peers.outlive()
            final = isinstance(error, RaykeepError)
            explained = final or isinstance(error, CallAbandoned)
            if not explained and not isinstance(error, SystemExit):
                with suppress(OSError):  # its log may be on the disk that is full
                    traceback.print_exception(error)
            text = str(error) if explained else f"{type(error).__name__}: {error}"
            report = cause_of_exception(error), text[:2000], final
            with suppress(Exception):
                ray.get(self._watchdog.failed.remote(*self._me, *report))
        finally:
            _exit(1)


def _exit(code: int) -> NoReturn:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)
