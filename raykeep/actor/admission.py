"""One process's dealings with the watchdog: leave to start, its group's rendezvous, its end."""

import asyncio
import ctypes
import faulthandler
import os
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import ray

from raykeep import disk
from raykeep.actor.launch import Launch
from raykeep.actor.parts import Process
from raykeep.actor.peers import CallAbandoned, Peers, wait_to_be_ended
from raykeep.actor.rendezvous import Rendezvous
from raykeep.actor.seat import Seat
from raykeep.actor.team import RankFailed, Team
from raykeep.diagnose.exits import cause_of_exception
from raykeep.errors import ActorLost, RaykeepError
from raykeep.store.folder import WATCHDOG
from raykeep.store.lease import Fenced, Lease
from raykeep.store.processes import (
    Assembly,
    Enrolment,
    PulseWriter,
    Watched,
    pulse_path,
    sigterm_path,
)

_LONGEST_BACK_OFF = 30.0


class Admission:
    _entry: Watched
    _rendezvous: Rendezvous
    _assembly: Assembly

    def __init__(self, launch: Launch, seat: Seat, enrolment: Enrolment) -> None:
        self._launch = launch
        self._seat = seat
        self._enrolment = enrolment
        self._lease: Lease | None = None
        self._pulse: PulseWriter | None = None
        self.peers: Peers | None = None

    async def ask(self) -> None:
        """Returns when this process may start, which a rank may once all its peers are there."""
        launch, label, context = self._launch, self._seat.label, ray.get_runtime_context()
        self._me = label, context.get_worker_id()
        self._node_id = context.get_node_id()
        self._watchdog = ray.get_actor(WATCHDOG, launch.namespace)
        await self._watchdog.enrol.remote(label, context.get_actor_id(), self._enrolment)
        self._entry = await self._watchdog.admit.remote(*self._me, os.getpid(), self._node_id)
        self._heed(self._entry)
        if disk.exists(launch.folder.watch(launch.number)):
            pulse = pulse_path(launch.folder, launch.number, *self._me)
            self._pulse = PulseWriter(pulse)
            _die_at_once_on_sigterm(sigterm_path(pulse))
        await asyncio.sleep(min(self._entry.start_at - time.time(), _LONGEST_BACK_OFF))
        if self._seat.size:
            self._rendezvous = Rendezvous(self._seat)
            ask = partial(self._watchdog.assemble.remote, *self._me, self._rendezvous.master)
            while not isinstance(answer := await ask(), Assembly):
                self._heed(answer)
            self._assembly = answer
            self.peers = Peers(launch, self._seat, answer.workers[0])

    def _heed(self, entry: Watched) -> None:
        if entry.lost is not None:
            raise ActorLost(entry.name, str(entry.lost_cause), entry.lost)
        if entry.worker_id != self._me[1]:
            os._exit(1)  # Ray has given up on this process, and started another

    def take_seat(self) -> Process:
        launch, seat = self._launch, self._seat
        if self._pulse is None:
            raise RaykeepError(
                f"its node, {socket.gethostname()}, does not see the run folder "
                f"{launch.folder.path}; mount it there at the same path"
            )
        self._lease = Lease.for_actor(
            launch.folder, launch.number, seat.label, self._entry.admissions
        )
        team = Team()
        if self.peers is not None:
            team = self.peers.team = self._rendezvous.join(self._assembly)
        several_nodes = launch.several_nodes or self._node_id != launch.driver_node
        return Process(launch, seat, self._lease, self._pulse, team, self.peers, several_nodes)

    async def ready(self, done: str) -> None:
        await self._watchdog.ready.remote(*self._me, done)

    def fail(self, error: BaseException) -> NoReturn:
        """The object may now be ahead of its journal, so only a new process can go on."""
        try:
            if isinstance(error, Fenced) or (self._lease and not self._lease.is_held()):
                os._exit(1)
            if isinstance(error, RankFailed):
                wait_to_be_ended()  # that rank reports it
            if self.peers is not None:
                with suppress(Exception):
                    self.peers.outlive()
            final = isinstance(error, RaykeepError)
            explained = final or isinstance(error, CallAbandoned)
            if not explained and not isinstance(error, SystemExit):
                traceback.print_exception(error)
            text = str(error) if explained else f"{type(error).__name__}: {error}"
            report = cause_of_exception(error), text[:2000], final
            with suppress(Exception):
                ray.get(self._watchdog.failed.remote(*self._me, *report))
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(1)


def _die_at_once_on_sigterm(evidence: Path) -> None:
    """Ray's handler refuses new calls and waits for those inside, which may be waiting for them.

    This is not the main thread, where alone Python sets handlers.
    """
    ctypes.CDLL(None).signal(int(signal.SIGTERM), ctypes.c_void_p(int(signal.SIG_DFL)))
    faulthandler.register(signal.SIGTERM, os.open(evidence, os.O_WRONLY | os.O_CREAT), chain=True)
    # A SIGTERM to a forked child, as from a process pool, is no evidence about this process.
    os.register_at_fork(after_in_child=partial(faulthandler.unregister, signal.SIGTERM))
