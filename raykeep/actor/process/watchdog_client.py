"""Asks the watchdog for permission to start, joins the rendezvous, and reports fatal errors."""

import asyncio
import logging
import os
import socket
import sys
import threading
import time
import traceback
from functools import partial
from typing import Any, NoReturn

import ray

from raykeep._ray import runtime
from raykeep.actor.process.control import MemoryUsage
from raykeep.actor.process.waits import warn
from raykeep.calls.outbox import Outbox
from raykeep.context import Launch
from raykeep.diagnose.errors import cause_of_exception, chain, line_that_tells, may_pass_here
from raykeep.distributed.coordinator import Coordinator, RankFailed
from raykeep.distributed.identity import ActorIdentity
from raykeep.distributed.peers import CallAbandoned, Peers, RankPeers, wait_to_be_killed
from raykeep.distributed.rendezvous import Rendezvous
from raykeep.errors import ActorLost, Diverged, RaykeepError
from raykeep.fast_tier.client import node_memory
from raykeep.probe.attach import attach
from raykeep.probe.client import ProbeClient
from raykeep.probe.processes import age
from raykeep.store.actor_records import ActorRecord, Enrolment, Membership
from raykeep.store.folder import WATCHDOG
from raykeep.store.lease import Fenced, Lease
from raykeep.store.pulse import PHASES, WAITING_FOR_MEMORY, PulseWriter
from raykeep.store.states import Check
from raykeep.util import disk, memory
from raykeep.util.log import ignoring

logger = logging.getLogger(__name__)

_LONGEST_BACK_OFF = 30.0
_HOLDER_SECONDS = 0.5  # for the watchdog's request of this one's resources to reach the node


class WatchdogClient:
    # From `wait_for_permission` on:
    pulse: PulseWriter
    _watchdog: Any
    _probe: ProbeClient
    monitor: memory.Monitor | None
    _record: ActorRecord
    _rendezvous: Rendezvous
    _membership: Membership

    def __init__(
        self, launch: Launch, identity: ActorIdentity, enrolment: Enrolment, outbox: Outbox
    ) -> None:
        self._launch = launch
        self._identity = identity
        self._label = identity.label
        self.enrolment = enrolment
        self._outbox = outbox
        self._lease: Lease | None = None
        self._exiting = threading.Lock()
        self.peers = Peers()  # until a rank has met its own

    async def wait_for_permission(self) -> None:
        """Return when this process may start, or raise `ActorLost`. A rank waits for its peers."""
        launch, worker = self._launch, ray.get_runtime_context()
        self._worker_id, self._node_id = worker.get_worker_id(), worker.get_node_id()
        self._watchdog = ray.get_actor(WATCHDOG, launch.namespace)
        self._sees_the_folder = disk.exists(launch.watch.path)
        # The probe comes first, so that it sees the death of any process that `status` has shown.
        if self._sees_the_folder:
            self._attach_to_the_probe()
        logger.info("%s asks the watchdog for permission to start", self._label)
        await self._watchdog.enrol.remote(self._label, worker.get_actor_id(), self.enrolment)
        gpus = [*map(str, ray.get_gpu_ids())]
        self._record = await self._watchdog.admit.remote(
            self._label, self._worker_id, os.getpid(), self._node_id, gpus, runtime.stderr_path()
        )
        self._require_permission(self._record)
        if self._sees_the_folder:
            await self._wait_for_memory()
        delay = min(self._record.failures.start_at - time.time(), _LONGEST_BACK_OFF)
        if delay > 0:
            logger.info("%s backs off for %.2f s", self._label, delay)
        await asyncio.sleep(delay)
        if self._identity.size:
            await self._wait_for_peers()

    def _attach_to_the_probe(self) -> None:
        launch = self._launch
        path = launch.watch.pulse(self._label, self._worker_id)
        self.pulse = PulseWriter(path)
        self.monitor = runtime.memory_monitor()
        self._probe = attach(
            launch,
            self._label,
            path,
            self.monitor,
            call_timeout=self.enrolment.call_timeout,
            progress=lambda: self.peers.progress(),
        )

    def _require_permission(self, record: ActorRecord) -> None:
        if record.failures.lost is not None:
            raise ActorLost(record.name, str(record.failures.lost_cause), record.failures.lost)
        if record.process.worker_id != self._worker_id:
            os._exit(1)  # Ray has given up on this process, and started another
        if record.process.planned_exit:  # it is on a bad node
            time.sleep(_HOLDER_SECONDS)
            _exit(0)

    async def _wait_for_memory(self) -> None:
        """After a kill for memory, wait for headroom: a restore would only be killed again."""
        failures = self._record.failures
        if not failures.memory_needed:
            return
        usage = self.memory_usage()
        needed = max(failures.memory_needed - usage.size, 1)
        if usage.headroom >= needed:
            return
        logger.info("%s waits for %s of memory", self._label, memory.amount(needed))
        await self._watchdog.report_memory_wait.remote(self._label, needed, usage.headroom)
        with self.pulse.meanwhile(WAITING_FOR_MEMORY):
            while self.memory_usage().headroom < needed and time.time() < failures.memory_deadline:
                await asyncio.sleep(0.2)

    async def _wait_for_peers(self) -> None:
        rendezvous = self._rendezvous = Rendezvous(self._identity)
        ask = partial(
            self._watchdog.join_rendezvous.remote, self._label, self._worker_id, rendezvous.master
        )
        logger.info("%s waits for the other ranks", self._label)
        while not isinstance(answer := await ask(), Membership):
            self._require_permission(answer)
        self._membership = answer
        self.peers = RankPeers(
            self._launch, self._identity, answer.workers[0], rendezvous.collectives, self._outbox
        )

    def take_lease(self) -> Lease:
        """Fence off every earlier process of this actor."""
        launch = self._launch
        if not self._sees_the_folder:
            raise RaykeepError(
                f"its node, {socket.gethostname()}, does not see the run folder "
                f"{launch.folder.path}; mount it there at the same path"
            )
        admissions = self._record.process.admissions
        self._lease = Lease.for_actor(launch.folder, launch.number, self._label, admissions)
        return self._lease

    def join_group(self) -> Coordinator:
        """Set up `torch.distributed`, if this is a rank."""
        if not self._identity.size:
            return Coordinator()
        host, port = self._membership.host, self._membership.port
        logger.info("%s joins its process group at %s:%d", self._label, host, port)
        return self._rendezvous.join(self._membership, self.enrolment.collective_timeout)

    def spans_nodes(self) -> bool:
        """Say whether the run has several nodes, so that this one may be lost by itself."""
        return self._launch.several_nodes or self._node_id != self._launch.driver_node

    def memory_usage(self) -> MemoryUsage:
        size = memory.anonymous(os.getpid()) + self._probe.children_memory
        headroom = node_memory(self._launch.folder, self.monitor).room
        return MemoryUsage(self._worker_id, self._node_id, size, headroom)

    async def report_ready(self, summary: str, check: Check | None) -> None:
        phases = {name: self.pulse.seconds[doing] for name, doing in PHASES.items()}
        await self._watchdog.report_ready.remote(
            self._label, self._worker_id, summary, self.memory_usage().size, age(), phases, check
        )

    @property
    def is_first_process(self) -> bool:
        return self._record.process.admissions == 1

    @property
    def deaths_in_a_row(self) -> int:
        return len(self._record.failures.streak)

    def exit_as_planned(self, worker_id: str | None = None) -> None:
        """Exit with no incident, if this process is that worker or none is named."""
        if worker_id in (None, self._worker_id):
            ray.get(self._watchdog.report_planned_exit.remote(self._label, self._worker_id))
            _exit(0)

    def exit_with_a_linked(self, peer: str) -> None:
        """Restart, since an actor has died with which this one may be stuck in a collective."""
        with self._exiting:
            name, labels = self._identity.name, [each.label for each in self._identity.all()]
            text = f"{name} restarts too, as it was in a push or a process group with {peer}"
            with ignoring(Exception):  # the launch is over
                ray.get(self._watchdog.report_planned_exit.remote(self._label, self._worker_id))
                warn(self._launch, self._label, text, "restarted", restarted=labels)
            _exit(0)

    def exit_on_error(self, error: BaseException) -> NoReturn:
        """Report a fatal error and exit, as the object may now be ahead of its journal."""
        try:
            logger.info("%s cannot go on after %r", self._label, error)
            if isinstance(error, Fenced) or (self._lease and not self._lease.is_held()):
                os._exit(1)
            if isinstance(error, RankFailed):
                wait_to_be_killed()  # that rank reports it
            with ignoring(Exception):
                self.peers.require_alive()
            if isinstance(error, Diverged):
                report = self._label, self._worker_id, str(error)[:2000]
                ray.get(self._watchdog.report_divergence.remote(*report))
                _exit(1)
            # Another try would only fill the space that lets the cause be recorded.
            if is_full := any(map(disk.is_full, chain(error))):
                self._launch.folder.reserve.unlink(missing_ok=True)
            final = is_full or isinstance(error, RaykeepError)
            explained = isinstance(error, RaykeepError | CallAbandoned)
            if not explained and not isinstance(error, SystemExit):
                with ignoring(OSError):  # its log may be on the disk that is full
                    traceback.print_exception(error)
            text = str(error) if explained else f"{type(error).__name__}: {error}"
            text = line_that_tells(error) if not explained and may_pass_here(error) else text
            details = cause_of_exception(error), text[:2000], final
            with ignoring(Exception):
                ray.get(self._watchdog.report_error.remote(self._label, self._worker_id, *details))
        finally:
            _exit(1)


def _exit(code: int) -> NoReturn:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)
