"""The Ray actor around a user's object. Ray restarts it; it restores what was inside."""

import asyncio
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from ray import cloudpickle

from raykeep import context, memory
from raykeep._ray import private
from raykeep.actor.audit import Audit, kept_fingerprints
from raykeep.actor.lifecycle import ActorLifecycle
from raykeep.actor.recovery import Recovered
from raykeep.actor.spec import ActorSpec, RayArguments
from raykeep.actor.user_object import INIT, UserObject
from raykeep.actor.user_thread import UserThread
from raykeep.actor.watchdog_client import WatchdogClient
from raykeep.calls.messages import Arguments, Header, Outcome, decode_call
from raykeep.calls.methods import Kind
from raykeep.calls.ordering import CallSequencer, PendingCall
from raykeep.diagnose.errors import cause_of_exception
from raykeep.distributed.identity import ActorIdentity
from raykeep.distributed.peers import CallKey, PeerStatus
from raykeep.errors import ActorLost, RaykeepError
from raykeep.store.actor_records import IMPORTING, Enrolment

# The driver's own calls. They pass the gate in order with its calls of the user's methods.
STAND, SAVE, REWIND, FINISH = "@stand", "@save", "@rewind", "@finish"
TRIM, RESTART, PRINTS = "@trim", "@restart", "@prints"


class ActorServer:
    def __init__(
        self,
        here: context.Launch,
        identity: ActorIdentity,
        enrolment: Enrolment,
        live: RayArguments,
    ) -> None:
        self._launch = context.current = here
        self._identity = identity
        self._lost: ActorLost | None = None
        self._admission = WatchdogClient(here, identity, enrolment)
        self._admitted = asyncio.Event()
        self._pending: Counter[str] = Counter()  # calls that have arrived, by method
        self._opening = asyncio.ensure_future(self._open(live))
        # Plain methods run on a thread of their own, where a blocking `ray.get` harms nothing.
        private.allow_blocking_calls()

    def __repr__(self) -> str:
        return self._identity.label if hasattr(self, "_seat") else type(self).__name__

    async def call(self, message: Any, *inputs: Any) -> Any:
        header, packed = decode_call(message)
        self._pending[header.method] += 1
        try:
            outcome = await self._outcome(header, Arguments(packed, inputs))
        finally:
            self._pending[header.method] -= 1
        return outcome.for_ray(header.num_returns)

    async def _outcome(self, header: Header, arguments: Arguments) -> Outcome:
        await self._admitted.wait()
        if (peers := self._admission.peers) and header.call_id in peers.abandoned:
            return peers.abandoned[header.call_id].outcome
        if not self._opening.done():
            await asyncio.shield(self._opening)
        if self._lost is not None:
            raise self._lost.with_traceback(None)
        if self._gate.is_past(header):
            return await self._thread.submit(lambda: self._life.keeper.recall(header))
        return await self._gate.enter(self._ticket(header, arguments))

    async def advance(self, caller: str, floor: int) -> None:
        await asyncio.shield(self._opening)
        if self._lost is None:
            await self._gate.advance(caller, floor)

    async def whereabouts(self, which: CallKey | None) -> PeerStatus:
        """For another rank. It is answered whatever the user's thread is stuck in."""
        # The watchdog answers all ranks at once, so a peer may be ahead of this one by a moment.
        await self._admitted.wait()
        if (peers := self._admission.peers) is None:
            return PeerStatus(None)
        expected = not self._opening.done() or (which and self._pending[which.method] > 0)
        return peers.whereabouts(which, expected=bool(expected))

    def _ticket(self, header: Header, arguments: Arguments) -> PendingCall:
        thread = self._thread
        method = self._plan.methods.get(header.method)
        if method is None:
            control = partial(self._control, header, arguments)
            return PendingCall(
                header, partial(thread.submit, control), alone=header.method != FINISH
            )
        # A rank's read-only calls may hold collectives, so they too need a repeatable order.
        alone = method.kind != Kind.READONLY or self._identity.size > 0
        if method.is_async and not alone:
            overlapping = lambda: self._life.keeper.run_overlapping(header, arguments)  # noqa: E731
            return PendingCall(
                header, partial(thread.overlap, overlapping), alone=False, stoppable=True
            )
        job = partial(self._run, header, method.kind, arguments)
        return PendingCall(header, partial(thread.submit, job), alone=alone)

    def _run(self, header: Header, kind: Kind, args: Arguments, resumed: bool = False) -> Outcome:
        outcome, error = self._life.keeper.run(header, kind, args, resumed=resumed)
        if error is not None and (peers := self._admission.peers):
            self._thread.put(partial(peers.settle, outcome, repr(error)))  # once it has replied
        return outcome

    def _control(self, header: Header, arguments: Arguments) -> Outcome:
        args, _ = arguments.open()
        if header.method == REWIND:
            return Outcome.returning(header, self._life.rewind(*args))
        keeper, admission = self._life.keeper, self._admission
        actions: dict[str, Callable[..., object]] = {
            STAND: lambda *a: keeper.stand(header, *a)._replace(usage=admission.usage()),
            TRIM: memory.trim,
            PRINTS: lambda: kept_fingerprints(keeper.parts.performer.actor),
            RESTART: admission.restart,
            SAVE: keeper.save,
            FINISH: keeper.parts.saver.wait,
        }
        try:
            return Outcome.returning(header, actions[header.method](*args))
        except RaykeepError as error:
            keeper.parts.lease.check()
            return Outcome.raising(header, error)

    async def _open(self, live: RayArguments) -> None:
        try:
            self._loop = asyncio.get_running_loop()
            await self._admission.ask()
            self._admitted.set()
            self._thread = UserThread(self._admission.fail)
            await self._admission.ready(await self._thread.submit(partial(self._start, live)))
        except ActorLost as lost:
            self._lost = lost
        except Exception as error:  # the watchdog could not write its record, say
            label = self._identity.label
            message = f"{label} could not start: {error}"
            self._lost = ActorLost(label, cause_of_exception(error), message)
        finally:
            self._admitted.set()

    def _start(self, live: RayArguments) -> str:
        process = self._admission.take_seat()
        plan = self._plan = ActorSpec.read(self._launch, self._identity.group, live)
        self._gate = CallSequencer(plan.overlap)
        sys.path += [path for path in plan.sys_path if path not in sys.path]
        with process.pulse.meanwhile(IMPORTING):
            cls = cloudpickle.loads(plan.cls)
        self._life = ActorLifecycle(process, self._open_gate)
        rehearsal = plan.resuming and self._life.must_rehearse()
        audit = Audit(self._launch.audit, self._identity) if self._launch.audit else None
        performer = UserObject(cls, plan.arguments, self._thread, audit, hold=rehearsal)
        return self._life.start(performer, rehearsal=rehearsal)

    def _open_gate(self, recovered: Recovered) -> None:
        book, intent = recovered.book, recovered.intent
        answers = {caller: dict(answers) for caller, answers in book.answers.items()}
        self._loop.call_soon_threadsafe(self._gate.learn, dict(book.floors), answers)
        if intent is not None and (header := intent.header) not in (None, INIT):
            assert header is not None
            assert intent.kind is not None
            assert intent.arguments is not None
            job = partial(self._run, header, intent.kind, Arguments(intent.arguments), True)
            start = partial(self._thread.submit, job)
            self._loop.call_soon_threadsafe(
                lambda: self._gate.resume(PendingCall(header, start, True))
            )
