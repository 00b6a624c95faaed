"""Receives a kept actor's calls, and hands them in order to the user's thread."""

import asyncio
import logging
from functools import partial
from typing import Any

import ray

from raykeep import context
from raykeep.actor.hosts.host import Host
from raykeep.actor.hosts.lifecycle import ActorLifecycle, must_rehearse
from raykeep.actor.process import control
from raykeep.actor.process.actor_context import ActorContext
from raykeep.actor.process.backlog import Backlog
from raykeep.actor.process.gone_callers import GoneCallers
from raykeep.actor.process.links import Links
from raykeep.actor.process.observer import ActorObserver
from raykeep.actor.process.server_calls import ServerCalls
from raykeep.actor.process.spec import ActorSpec, RayArguments, servers_beside
from raykeep.actor.process.user_object import INIT, UserObject
from raykeep.actor.process.user_thread import UserThread
from raykeep.actor.recovery.recovered import Recovered
from raykeep.calls import scope
from raykeep.calls.messages import Arguments, Header, Outcome, decode_call
from raykeep.calls.methods import Kind
from raykeep.calls.ordering import CallSequencer, PendingCall
from raykeep.calls.payload import Payload
from raykeep.calls.serialization import keep_arrivals_packed
from raykeep.context import Launch, RunContext
from raykeep.distributed.broken_links import LinkBroken, watch_collectives
from raykeep.distributed.identity import ActorIdentity
from raykeep.distributed.peers import CallKey, PeerStatus
from raykeep.errors import RaykeepError, Refused
from raykeep.replay.effects import PlainCalls
from raykeep.state import adapters
from raykeep.store.actor_records import Enrolment
from raykeep.store.pulse import IMPORTING
from raykeep.store.states import Check
from raykeep.util import secret_references
from raykeep.util.log import ignoring

logger = logging.getLogger(__name__)


class KeptHost(Host):
    """Its coroutines run on Ray's event loop, and its plain methods on the user's thread."""

    def __init__(
        self, launch: Launch, identity: ActorIdentity, enrolment: Enrolment, held: RayArguments
    ) -> None:
        super().__init__(launch, identity, enrolment, held)
        context.set_current(RunContext(launch, None, self._outbox.sent_so_far, self._next_child))
        self._gone_callers = GoneCallers()
        self._plain_calls = PlainCalls()
        self._backlog = Backlog(launch, identity, enrolment.call_timeout, self._awaited)

    async def call(self, message: Any, *inputs: Any, payload: Payload | None = None) -> Any:
        """Take a call of a user's method, or a control message."""
        header, packed = decode_call(message)
        if payload is not None:
            packed = packed._replace(payload=payload)
        self._gone_callers.add(header.caller)
        with self._backlog.pending(header):
            outcome = await self._outcome_of(header, Arguments(packed, inputs))
        return outcome.for_ray(header.num_returns)

    async def advance(self, caller: str, floor: int) -> None:
        """Stop waiting for the caller's calls before number `floor`, which will never arrive."""
        await asyncio.shield(self._starting)
        if self._lost is None:
            await self._sequencer.advance(caller, floor)

    async def peer_status(self, key: CallKey | None) -> PeerStatus:
        """Tell another rank how far this one is, whatever the user's thread is stuck in."""
        # The watchdog answers all ranks at once, so a peer may be ahead of this one by a moment.
        await self._can_answer.wait()
        has_arrived = key is not None and self._backlog.has(key.method)
        return self._watchdog.peers.status(key, expected=has_arrived or not self._starting.done())

    def _next_child(self) -> tuple[str, int]:
        return self._identity.actor, next(self._user_object.children)

    def _awaited(self) -> list[str]:
        return self._outbox.awaited() + self._plain_calls.names()

    async def _outcome_of(self, header: Header, arguments: Arguments) -> Outcome:
        await self._can_answer.wait()
        if abandoned := self._watchdog.peers.abandoned.get(header.call_id):
            return abandoned.outcome
        await self._wait_until_built()
        if self._sequencer.is_past(header):
            return await self._thread.submit(
                lambda: self._lifecycle.services.executor.recorded_outcome(header)
            )
        return await self._sequencer.submit(self._pending_call(header, arguments))

    def _pending_call(self, header: Header, arguments: Arguments) -> PendingCall:
        thread, method = self._thread, self._spec.methods.get(header.method)
        if method is None:
            job = partial(self._run_control, header, arguments)
            exclusive = header.method != control.WaitForSave.method()
            return PendingCall(header, partial(thread.submit, job), exclusive)
        # A rank's read-only calls may hold collectives, so they too need a repeatable order.
        exclusive = method.kind != Kind.READONLY or method.pushes or self._identity.size > 0
        if method.is_async and not exclusive:
            start = partial(thread.overlap, partial(self._run_overlapping, header, arguments))
            return PendingCall(header, start, exclusive=False, cancellable=True)
        job = partial(self._run, header, method.kind, arguments)
        return PendingCall(header, partial(thread.submit, job), exclusive)

    def _run(self, header: Header, kind: Kind, args: Arguments, resumed: bool = False) -> Outcome:
        self._backlog.running = header
        if self._spec.overlap > 1 and (method := self._spec.methods.get(header.method)):
            self._thread.while_waiting = self._backlog.while_it_waits(header.method, method)
        outcome, error = self._lifecycle.services.executor.run(header, kind, args, resumed=resumed)
        self._backlog.running = self._thread.while_waiting = None
        if error is not None and self._identity.size:
            # As the thread's next job, so that the caller need not wait for it.
            self._thread.put(partial(self._watchdog.peers.resolve_error, outcome, repr(error)))
        return outcome

    async def _run_overlapping(self, header: Header, arguments: Arguments) -> Outcome:
        return await self._lifecycle.services.executor.run_overlapping(header, arguments)

    def _run_control(self, header: Header, arguments: Arguments) -> Outcome:
        (message,), _ = arguments.open()
        if isinstance(message, control.TryResume):
            commit = isinstance(message, control.CommitResume)
            try:
                result = self._lifecycle.resume(message.mark, commit=commit)
            except Refused as error:  # any other ends the process
                return Outcome.raising(header, Refused(f"{self._identity.name}: {error}"))
            return Outcome.returning(header, result)
        try:
            return Outcome.returning(header, self._handle(header, message))
        except RaykeepError as error:
            self._lease.check()
            return Outcome.raising(header, error)

    def _handle(self, header: Header, message: object) -> object:
        services = self._lifecycle.services
        match message:
            case control.PrepareCommit():
                services.executor.answers.drop_acknowledged(header)
                self._gone_callers.look()
                services.executor.reads.at_step_end()
                return services.step_end.prepare_commit(message)
            case control.TakeReadings():
                return services.step_end.readings()
            case control.SaveNow(barrier):
                return services.saves.save_now() if self._coordinator.barrier(barrier) else None
            case control.PushAgain(barrier):
                if are_all_here := self._coordinator.barrier(barrier):
                    services.executor.push_again(header)
                return are_all_here
            case control.WaitForSave():
                services.checkpointer.wait()
                return None
            case control.AskObserver():
                return self._user_object.observer.report(self._user_object.actor)
        return self._answer(message)

    async def _start(self, held: RayArguments) -> None:
        keep_arrivals_packed()  # at once, as calls arrive while it waits for permission
        await super()._start(held)

    async def _build(self, held: RayArguments) -> tuple[str, Check | None]:
        self._loop = asyncio.get_running_loop()
        self._can_answer.set()
        self._thread = UserThread(self._watchdog.exit_on_error)
        recovered = await self._thread.submit(partial(self._build_or_recover, held))
        return recovered.summary(), recovered.check

    def _build_or_recover(self, held: RayArguments) -> Recovered:
        """Import the user's class, and build its object or recover it."""
        launch, identity, watchdog = self._launch, self._identity, self._watchdog
        self._lease = watchdog.take_lease()
        self._coordinator = watchdog.join_group()
        links = Links(identity, watchdog.exit_with_a_linked)
        if identity.size:
            watch_collectives(partial(self._on_broken_link, links), self._require_peers)
        spec = self._spec = ActorSpec.read(launch, identity, held)
        secret_references.learn_from_arguments(spec.arguments.packed.data)
        self._sequencer = CallSequencer(spec.overlap)
        self._gone_callers.forgetters["sequencer"] = lambda gone: self._loop.call_soon_threadsafe(
            self._sequencer.forget, gone
        )
        logger.info("%s imports its class", identity.label)
        with watchdog.pulse.meanwhile(IMPORTING):
            cls, registered = spec.import_class()
        adapters.registered.update(registered)
        self._coordinator.on_rank_zero(self._have_servers_make_way)
        rehearsal = spec.resuming and must_rehearse(launch, identity, self._coordinator)
        observer = (launch.observer or ActorObserver)(identity)
        servers = ServerCalls(identity.name, links)
        self._user_object = UserObject(
            launch, spec, cls, self._thread, servers, observer, self._backlog, hold=rehearsal
        )
        shared = ActorContext(
            launch=launch,
            identity=identity,
            user_object=self._user_object,
            watchdog=watchdog,
            lease=self._lease,
            coordinator=self._coordinator,
            outbox=self._outbox,
            plain_calls=self._plain_calls,
            gone_callers=self._gone_callers,
        )
        self._lifecycle = ActorLifecycle(shared, self._restore_sequencer)
        is_new = watchdog.is_first_process and not spec.resuming
        return self._lifecycle.start(is_new=is_new, is_rehearsal=rehearsal)

    def _have_servers_make_way(self) -> None:
        """Take the GPU before anything is built on it, as when the trainer first started."""
        if servers := servers_beside(self._launch, self._identity.name):
            with self._watchdog.pulse.meanwhile("while waiting for servers to free its GPU"):
                ray.get([each.make_way.remote() for each in servers])

    def _require_peers(self) -> None:
        with scope.suspended():
            self._watchdog.peers.require_alive()

    def _on_broken_link(self, links: Links, error: LinkBroken) -> None:
        """End this process. The error is its cause only if no peer and no linked server died."""
        with scope.suspended():
            with ignoring(Exception):
                links.require_alive()
            self._watchdog.exit_on_error(error)

    def _restore_sequencer(self, recovered: Recovered) -> None:
        """Hand it the journal's answers, and the call that must run first, if there is one."""
        cache, intent = recovered.state.answer_cache, recovered.intent
        answers = {caller: dict(answers) for caller, answers in cache.answers.items()}
        self._loop.call_soon_threadsafe(self._sequencer.restore, dict(cache.floors), answers)
        if intent is None or (header := intent.header) is None or header == INIT:
            return
        assert intent.kind is not None
        assert intent.arguments is not None
        job = partial(self._run, header, intent.kind, Arguments(intent.arguments), resumed=True)
        start = partial(self._thread.submit, job)
        self._loop.call_soon_threadsafe(
            lambda: self._sequencer.resume(PendingCall(header, start, exclusive=True))
        )
