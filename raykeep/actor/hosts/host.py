"""Starts an actor's process, and answers the control messages that every kind of actor takes."""

import asyncio
import logging
from abc import ABC, abstractmethod

import ray

from raykeep._ray import runtime
from raykeep.actor.process import control
from raykeep.actor.process.spec import RayArguments
from raykeep.actor.process.watchdog_client import WatchdogClient
from raykeep.calls.outbox import Outbox
from raykeep.context import Launch
from raykeep.diagnose.errors import cause_of_exception
from raykeep.distributed.identity import ActorIdentity
from raykeep.errors import ActorLost, RaykeepError
from raykeep.redaction import known
from raykeep.store.actor_records import Enrolment
from raykeep.store.states import Check
from raykeep.util import gpu_memory, log, memory

logger = logging.getLogger(__name__)


class Host(ABC):
    """The Ray actor in which a user's object lives.

    After a death Ray starts a new process, and repeats to it the calls that were in flight.
    """

    def __init__(
        self, launch: Launch, identity: ActorIdentity, enrolment: Enrolment, held: RayArguments
    ) -> None:
        log.configure(launch.log_level)
        known.adopt(launch.secrets)
        self._launch = launch
        self._identity = identity
        self._outbox = Outbox(identity.actor)
        self._watchdog = WatchdogClient(launch, identity, enrolment, self._outbox)
        self._lost: ActorLost | None = None
        self._can_answer = asyncio.Event()  # what needs no object, which may take long to build
        self._starting = asyncio.ensure_future(self._start(held))
        # Plain methods run on a thread of their own, where a blocking `ray.get` harms nothing.
        runtime.allow_blocking_calls()

    def __repr__(self) -> str:
        return self._identity.label if hasattr(self, "_identity") else type(self).__name__

    async def worker_id(self) -> str:
        return str(ray.get_runtime_context().get_worker_id())

    async def outlive(self, worker_id: str) -> None:
        """Return once that worker has been replaced."""
        if worker_id == await self.worker_id():
            await asyncio.Future()

    async def _start(self, held: RayArguments) -> None:
        label = self._identity.label
        try:
            await self._watchdog.wait_for_permission()
            summary, check = await self._build(held)
            logger.info("%s is ready: %s", label, summary)
            await self._watchdog.report_ready(summary, check)
        except ActorLost as lost:
            self._lost = lost
        except Exception as error:  # the watchdog could not write its record, say
            message = f"{label} could not start: {error}"
            self._lost = ActorLost(label, cause_of_exception(error), message)
        finally:
            self._can_answer.set()

    @abstractmethod
    async def _build(self, held: RayArguments) -> tuple[str, Check | None]:
        """Build the user's object, or end the process. Returns what was done, and its check."""

    async def _wait_until_built(self) -> None:
        if not self._starting.done():
            await asyncio.shield(self._starting)
        if self._lost is not None:
            raise self._lost.with_traceback(None)

    def _answer(self, message: object) -> object:
        """Answer a control message that is not particular to this kind of actor, or refuse it."""
        match message:
            case control.TakeReadings():
                return control.Readings(self._watchdog.memory_usage(), gpu_memory.usages())
            case control.TrimHeap(of_gpus):
                return gpu_memory.trim() if of_gpus else memory.trim()
            case control.RestartProcess(worker_id):
                self._watchdog.exit_as_planned(worker_id)
                return None
        raise RaykeepError(f"{self._identity.label} does not take the message {message!r}")
