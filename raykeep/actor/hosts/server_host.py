"""Receives a server's calls, which overlap and are not journalled."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from raykeep import context
from raykeep.actor.hosts.host import Host
from raykeep.actor.process import control
from raykeep.actor.process.links import Process
from raykeep.actor.process.spec import ActorSpec, RayArguments
from raykeep.actor.serving.call_log import Entry, StoredLog, from_mark
from raykeep.actor.serving.patience import Patience
from raykeep.actor.serving.pushers import Pushers
from raykeep.actor.serving.served_object import ServedObject
from raykeep.actor.serving.stream_check import StreamCheck, StreamNotes
from raykeep.actor.serving.user_loop import ExitRequested
from raykeep.calls.messages import Arguments, Header, Outcome
from raykeep.calls.methods import READY, Kind
from raykeep.calls.ordering import numbers_between
from raykeep.calls.serialization import Packed, has_dead_handle, in_transit, pack_error, unpack
from raykeep.calls.server_stream import RequestHeader, RequestId
from raykeep.context import Launch, RunContext
from raykeep.diagnose.errors import may_pass_here, poisons_the_process
from raykeep.distributed.identity import ActorIdentity
from raykeep.errors import ActorLost, RaykeepError
from raykeep.store.actor_records import Enrolment
from raykeep.store.folder import file_name
from raykeep.store.pulse import IDLE, IMPORTING, SETTING_UP
from raykeep.store.states import Check
from raykeep.util.log import ignoring
from raykeep.weights import versions


class ServerHost(Host):
    _served: ServedObject
    _streams: StreamNotes

    def __init__(
        self, launch: Launch, identity: ActorIdentity, enrolment: Enrolment, held: RayArguments
    ) -> None:
        super().__init__(launch, identity, enrolment, held)
        patience = Patience(launch, identity.label, self._exit) if enrolment.retry_errors else None
        self._patience = patience
        context.set_current(RunContext(launch, retrying=patience.retrying if patience else None))
        self._pushers = Pushers(identity.label, launch.namespace, self._watchdog.exit_with_a_linked)
        # The setup and `latest` calls that have begun, by caller and number.
        self._begun: dict[str, dict[int, asyncio.Event]] = defaultdict(
            lambda: defaultdict(asyncio.Event)
        )
        self._acked: dict[str, int] = {}  # by caller, as in `RequestHeader`

    async def call(self, request: RequestHeader, packed: Packed, *inputs: Any) -> Any:
        """Take a call of a user's method, or a control message."""
        count, arguments = int(request.num_returns), Arguments(packed, inputs)
        header = Header(request.caller, request.number, request.method, count, 0, request.acked)
        try:
            if header.method.startswith("@"):
                outcome = Outcome.returning(header, await self._control(request, arguments))
            else:
                outcome = await self._outcome_of(request, header, arguments)
        except ActorLost:
            raise
        except Exception as error:
            outcome = Outcome.raising(header, error)
        return outcome.for_ray(count)

    async def stream(
        self, request: RequestHeader, packed: Packed, *inputs: Any
    ) -> AsyncIterator[Any]:
        """Take a call of a generator."""
        await self._wait_for_turn(request)
        await self._wait_for_weights(request)
        own = RequestId(request.caller, request.number)
        with self._streams.checking(request.method, own, request.continues) as check:
            try:
                with self._in_flight(call_id := f"{own.caller}-{own.number}", request.method):
                    batches = self._served.iterate(
                        request.method, Arguments(packed, inputs), call_id
                    )
                    items = self._checked_items(batches, check)
                    async with aclosing(items):
                        async for item in items:
                            yield in_transit(item)
            except Exception as error:
                await self._judge(error)
                # Ray drops what comes at a place that the caller has filled, an error too. So the
                # error takes each place up to the first that the caller is sure to lack.
                for _ in range(check.unrepeated):
                    yield unpack(pack_error(request.method, error))
                raise

    async def _checked_items(
        self, batches: AsyncGenerator[list[tuple[Packed, bytes]], None], check: StreamCheck
    ) -> AsyncGenerator[Packed, None]:
        async with aclosing(batches):
            async for ready in batches:
                count = await check.admit([digest for _, digest in ready])
                for item, _ in ready[:count]:
                    yield item
                if count < len(ready):
                    raise check.refusal(has_ended=False)
        if check.unrepeated:
            raise check.refusal(has_ended=True)

    async def link(self, peer: Process, is_push: bool) -> str:
        """Share a kept actor's fate, for good or until `end_push`. Returns this worker's id."""
        await self._wait_until_built()
        self._pushers.link(peer, is_push=is_push)
        pushers, first = self._served.log.pushers, peer.identity._replace(rank=0)
        if is_push and pushers.get(first.name) != first:
            await self._log(Entry(pushers=(first,)))
        return await self.worker_id()

    async def end_push(self, peer: Process, worker_id: str, succeeded: bool) -> None:
        await self._require_worker(worker_id)
        self._pushers.end_push(peer, succeeded=succeeded)

    async def _require_worker(self, worker_id: str | None) -> None:
        """Never answer a call on a link to an earlier process. Its caller is about to restart."""
        if worker_id not in (None, await self.worker_id()):
            await asyncio.Future()

    async def _wait_for_turn(self, request: RequestHeader) -> None:
        await self._require_worker(request.linked_to)
        await self._wait_until_built()
        await self._wait_for_earlier(request)

    async def _wait_for_earlier(self, request: RequestHeader) -> None:
        """Wait until the caller's last setup or `latest` call has begun here, or is over."""
        if request.after is None or request.after[0] < self._acked.get(request.caller, 0):
            return
        if not (begun := self._begun[request.caller][request.after[0]]).is_set():
            either = asyncio.ensure_future(begun.wait()), request.after[1].as_future()
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            either[1].add_done_callback(lambda done: done.cancelled() or done.exception())
            begun.set()

    async def _wait_for_weights(self, request: RequestHeader) -> None:
        is_owed = self._pushers.is_owed_weights and self._served.asks_for_weights
        if is_owed and request.linked_to is None and request.method != READY:
            await self._pushers.get_weights(request.group)

    async def _outcome_of(
        self, request: RequestHeader, header: Header, arguments: Arguments
    ) -> Outcome:
        await self._wait_for_turn(request)
        served = self._served
        if served.shares_a_gpu and header.method == "make_way":  # so later requests need a push
            self._pushers.expect(served.log.pushers.values())
            return await self._run(header, arguments, counted=False)
        if served.kind_of(header.method) not in (Kind.SETUP, Kind.LATEST):
            await self._wait_for_weights(request)
            return await self._run(header, arguments, counted=request.linked_to is None)
        begun, acked = self._begun[header.caller], self._acked.get(header.caller, 0)
        for number in numbers_between(begun, acked, header.acked):
            begun.pop(number).set()
        self._acked[header.caller] = max(acked, header.acked)
        begun[header.number].set()
        if request.linked_to is not None:  # its caller makes it again
            return await self._run(header, arguments, counted=False)
        if earlier := served.log.answers.answers.get(header.caller, {}).get(header.number):
            return earlier
        # It goes on if the caller gives up, or the object and the log would no longer agree.
        return await asyncio.shield(self._start_logged(header, arguments))

    def _start_logged(self, header: Header, arguments: Arguments) -> "asyncio.Future[Outcome]":
        served = self._served
        call = served.running[header.call_id] = served.to_log(
            header.call_id, header.method, arguments
        )
        work = served.start(header.method, arguments, header.call_id)

        async def finish() -> Outcome:
            try:
                if not (outcome := await self._finish(header, work)).failed:
                    await self._log(Entry(call, (header, outcome.for_journal())))
                return outcome
            finally:
                del served.running[header.call_id]

        return asyncio.ensure_future(finish())

    async def _run(self, header: Header, arguments: Arguments, *, counted: bool) -> Outcome:
        start = partial(
            self._served.start, header.method, arguments, header.call_id, counted=counted
        )
        work = self._patience.start(start) if self._patience and counted else start()
        return await self._finish(header, work)

    async def _finish(self, header: Header, work: "asyncio.Future[Any]") -> Outcome:
        with self._in_flight(header.call_id, header.method):
            try:
                return Outcome.returning(header, await work)
            except Exception as error:
                await self._judge(error)
                return Outcome.raising(header, error)

    @contextmanager
    def _in_flight(self, call_id: str, method: str) -> Iterator[None]:
        # With no usual length: a request may well wait for long, as on a queue or in a pause.
        self._watchdog.pulse.begin(call_id, f"in {method}", None)
        try:
            yield
        finally:
            self._watchdog.pulse.end(call_id, progress=True)

    async def _judge(self, error: Exception) -> None:
        """Return only if the error is the call's own, and so the caller's to see."""
        await self._pushers.require_alive()
        is_retried = self._patience and may_pass_here(error)
        if isinstance(error, ExitRequested) or poisons_the_process(error) or is_retried:
            self._exit(error)

    def _exit(self, error: BaseException) -> NoReturn:
        cause = error.__cause__ if isinstance(error, ExitRequested) else None
        self._watchdog.exit_on_error(cause or error)

    async def _log(self, entry: Entry) -> None:
        try:
            await self._served.add(entry)
        except (OSError, RaykeepError) as error:  # the object is now ahead of its log
            self._exit(error)

    async def _control(self, request: RequestHeader, arguments: Arguments) -> object:
        (message,), _ = arguments.open()
        await self._can_answer.wait()
        if self._lost or self._watchdog.is_first_process or isinstance(message, control.Restore):
            await self._wait_until_built()
        await self._wait_for_earlier(request)
        match message:
            case control.PrepareCommit():
                return await self._prepare_commit()
            case control.Restore():
                return await self._restore(message)
        return self._answer(message)

    async def _prepare_commit(self) -> control.ServerEnd:
        served = self._served
        if not served.log.in_loop:
            await self._log(Entry(begins_loop=True))
        running = list(served.running.values())
        held = (each.arguments.versions for each in (*served.log.calls.values(), *running))
        needed = versions.held_in_this_process().union(*held)
        return control.ServerEnd(served.log.for_mark(running), needed)

    async def _restore(self, message: control.Restore) -> list[str]:
        """Repeat the calls that an earlier launch made in its loop. Returns warnings."""
        served, warnings = self._served, []
        calls, names = (
            from_mark(message.calls, self._launch.folder.mark) if message.calls else ([], [])
        )
        for call in (each for each in calls if not served.has_made(each)):
            if served.kind_of(call.method) is None or has_dead_handle(call.arguments):
                warnings.append(
                    f"the last call of {call.method} is not made again: the method is gone, or it "
                    "was given a plain actor of an earlier job"
                )
                continue
            with ignoring(*(() if call.is_finished else (Exception,))):
                await served.start(call.method, Arguments(call.arguments))
                await self._log(Entry(call))
        pushers = tuple(each for each in message.actors if each.name in names)
        await self._log(Entry(pushers=pushers, begins_loop=True))
        self._pushers.expect(served.log.pushers.values())
        return warnings

    async def _build(self, held: RayArguments) -> tuple[str, Check | None]:
        try:
            await self._repeat_the_log(held)
        except Exception as error:
            self._exit(error)
        count = len(self._served.log.calls)
        summary = f"started it anew and repeated {count} setup or latest call{'s' * (count != 1)}"
        if pushers := ", ".join(self._served.log.pushers):
            summary += f"; it gets the weights of {pushers} before it serves"
        return f"{summary}; a server keeps no state to compare", None

    async def _repeat_the_log(self, held: RayArguments) -> None:
        launch, label, pulse = self._launch, self._identity.label, self._watchdog.pulse
        lease = self._watchdog.take_lease()
        path, syncs = launch.watch.path / file_name(label), self._watchdog.spans_nodes()
        stored = StoredLog(Path(f"{path}.calls"), lease, several_nodes=syncs)
        self._served = ServedObject(ActorSpec.read(launch, self._identity, held), stored)
        self._streams = StreamNotes(Path(f"{path}.streams"), label, syncs=syncs)
        self._pushers.expect(self._served.log.pushers.values())
        self._can_answer.set()
        pulse.between_calls(IMPORTING)
        await self._served.import_class()
        pulse.between_calls(SETTING_UP)
        await self._served.build()
        pulse.between_calls(IDLE)
