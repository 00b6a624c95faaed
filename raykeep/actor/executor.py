"""Runs a live call on the user's thread, and journals it before its outcome may leave."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from raykeep.actor.copier import Copier
from raykeep.actor.fingerprinter import Fingerprinter
from raykeep.actor.save_scheduler import SaveScheduler
from raykeep.actor.user_object import INIT, UserObject
from raykeep.calls.effects import Effects
from raykeep.calls.messages import Arguments, Header, Outcome
from raykeep.calls.methods import Kind
from raykeep.calls.outbox import Outbox
from raykeep.calls.scope import CallScope
from raykeep.calls.stream import Address, CallRequest, stream_to
from raykeep.distributed.peers import Peers
from raykeep.errors import RaykeepError
from raykeep.replay.effects import CallEffects, PlainCalls
from raykeep.replay.records import Record
from raykeep.replay.writer import JournalWriter
from raykeep.state import rng
from raykeep.store.pulse import PulseWriter
from raykeep.weights.store import VersionStore
from raykeep.weights.versions import Version

# Ray keeps a larger result on the node that made it, and makes the call again if that node dies.
_LARGEST_INLINE_RESULT = 64 << 10


class PushFailed(Exception):
    pass


class CallExecutor:
    def __init__(
        self,
        user_object: UserObject,
        writer: JournalWriter,
        saves: SaveScheduler,
        *,
        fingerprinter: Fingerprinter,
        copier: Copier,
        outbox: Outbox,
        plain_calls: PlainCalls,
        version_store: VersionStore,
        peers: Peers,
        pulse: PulseWriter,
        several_nodes: bool,
        earlier_effects: Effects,
        unmade: dict[str, str],
    ) -> None:
        self._user_object = user_object
        self._writer = writer
        self._state = writer.state
        self._saves = saves
        self._fingerprinter = fingerprinter
        self._copier = copier
        self._outbox = outbox
        self._plain_calls = plain_calls
        self._earlier_effects = earlier_effects  # of the call that was running at the last death
        self._unmade = unmade  # as in `Recovered`
        self._overlapping = 0  # calls that have begun and wait, with the state perhaps half changed
        self._has_intent = False  # the running call has a record that holds its arguments
        self._version_store = version_store
        self._peers = peers
        self._pulse = pulse
        self._several_nodes = several_nodes
        # Read-only outcomes that may yet be asked for again, by caller. They need a place in
        # the journal only when the state is about to change.
        self._unrecorded: dict[str, dict[int, tuple[Header, Outcome]]] = {}
        self._checked_methods: set[str] = set()

    def run_init(self) -> None:
        """Run `__init__` for the first time, and raise its error if it has one."""
        _, error = self._run_and_journal(INIT, Kind.SETUP, None)
        if error is not None:
            raise error

    def run(
        self, header: Header, kind: Kind, arguments: Arguments, *, resumed: bool = False
    ) -> tuple[Outcome, BaseException | None]:
        """Run a call to its end. `resumed` is for one that was running at the last death."""
        if self._unmade and kind not in (Kind.SETUP, Kind.LATEST):
            return self._refusal(header), None
        if kind != Kind.SETUP and not resumed and not self._overlapping:
            self._saves.before_call()
        with self._in_flight(header), self._peers.until_journalled():
            self.drop_acknowledged(header)
            outcome, error = self._run_and_journal(header, kind, arguments)
        if not self._overlapping:
            self._saves.after_call()
        return outcome, error

    async def run_overlapping(self, header: Header, arguments: Arguments) -> Outcome:
        """Run an `async` read-only call, beside which others may run whenever it waits."""
        if self._unmade:
            return self._refusal(header)
        if not self._overlapping:
            self._saves.before_call()
        self._saves.before_read()
        with self._in_flight(header):
            self.drop_acknowledged(header)
            self._overlapping += 1
            try:
                outcome = await self._user_object.call_overlapping(header, arguments)
            finally:
                self._overlapping -= 1
                self._fingerprinter.forget_the_last()
            self._keep_answer(header, outcome)
        if not self._overlapping:
            self._saves.after_call()
        return outcome

    def _refusal(self, header: Header) -> Outcome:
        return Outcome.raising(header, RaykeepError(next(iter(self._unmade.values()))))

    def push_again(self, asking: Header) -> None:
        """Repeat the last call of each push method. It is not journalled, as it changes nothing.

        An error ends the process, since a peer may be waiting in one of its collectives.
        """
        self._saves.before_read()
        self._fingerprinter.forget_the_last()
        generators = rng.capture()
        for method, packed in self._state.pushes.items():
            if method not in self._user_object.pushes:  # in edited code
                continue
            header = Header(asking.caller, asking.number, method)
            scope = CallScope(lambda address, request: stream_to(address).send(request), None)
            with self._in_flight(header):
                _, error = self._user_object.call(header, Kind.READONLY, Arguments(packed), scope)
            if error is not None:
                raise PushFailed(f"{method} raised {error!r} for a restarted server") from error
        rng.restore(generators)

    def recorded_outcome(self, header: Header) -> Outcome:
        """Answer a call that is long over, which Ray makes again to rebuild a lost object."""
        if (outcome := self._writer.find_outcome(header.call_id)) is not None:
            return outcome
        message = f"the result of an old call of {header.method} is lost, and cannot be made again"
        return Outcome.raising(header, RaykeepError(message))

    def drop_acknowledged(self, header: Header) -> None:
        """Forget the read-only outcomes that the caller says it has received."""
        waiting = self._unrecorded.get(header.caller, {})
        while waiting and (oldest := next(iter(waiting))) < header.acked:
            del waiting[oldest]

    def forget(self, callers: set[str]) -> None:
        self._state.answer_cache.forget(callers)
        self._unrecorded = {k: v for k, v in self._unrecorded.items() if k not in callers}

    @contextmanager
    def _in_flight(self, header: Header) -> Iterator[None]:
        usual = self._state.longest.get(header.method)
        self._pulse.begin(header.call_id, f"in {header.method}", usual)
        started = time.monotonic()
        try:
            yield
        except asyncio.CancelledError:  # any other ends the process, and the pulse tells where
            self._pulse.end(header.call_id, progress=False)
            raise
        self._state.add_duration(header.method, time.monotonic() - started)
        self._pulse.end(header.call_id, progress=True)

    def _run_and_journal(
        self, header: Header, kind: Kind, arguments: Arguments | None
    ) -> tuple[Outcome, BaseException | None]:
        record = Record("call", header, kind, pushes=header.method in self._user_object.pushes)
        # A rank's read-only call may hold a collective that a peer will need in a recovery.
        replayable = kind != Kind.READONLY or self._state.is_rank or record.pushes
        if kind == Kind.READONLY:
            self._saves.before_read()
        else:
            self._saves.before_change()
        self._fingerprinter.forget_the_last()
        if replayable:
            try:
                record.arguments = arguments.for_journal(in_place=True) if arguments else None
            except Exception as unstorable:
                outcome = Outcome.raising(header, unstorable)
                with self._peers.tracking(header, replayed=False):
                    self._keep_answer(header, outcome)
                return outcome, unstorable
            self._journal_answers()
            self._writer.payloads.begin(record.arguments.payloads() if record.arguments else ())
            record.before = rng.changes(rng.capture(), self._state.generators)

        scope, effects, self._has_intent = self._scope(record, arguments), None, False
        if replayable:
            journal = partial(self._journal_intent, record, arguments)
            effects = CallEffects(header, kind, self._earlier_effects, self._plain_calls, journal)
            scope.effects = effects
        started = time.perf_counter()
        with self._peers.tracking(header, replayed=False):
            outcome, error = self._user_object.call(header, kind, arguments, scope)
        record.seconds = time.perf_counter() - started
        if error is not None:
            self._peers.check_error(error)
        record.sent, record.published, record.loaded = scope.sent, scope.published, scope.loaded
        if not replayable and not record.sent:
            self._keep_answer(header, outcome)
            return outcome, error

        # Before a look at the state has FSDP free what the result may be a view of.
        self._writer.payloads.begin([each.payload for each in outcome.values if each.payload])
        record.effects = effects.for_the_record if effects else {}
        record.key, record.given = scope.key, scope.given
        if header is INIT:
            record.code = self._user_object.code
        if kind != Kind.READONLY and (header is not INIT or error is None):
            required = kind == Kind.SETUP or error is not None
            self._fingerprinter.after_call(record, required=required)
            if error is None and (error := self._check_state(record)):
                outcome, record.refused = Outcome.raising(header, error), True
        if header is not INIT or error is None:
            self._journal_call(record, outcome, replayable=replayable)
        return outcome, error

    def _journal_call(self, record: Record, outcome: Outcome, *, replayable: bool) -> None:
        known = self._state.generators | record.before
        record.after = rng.changes(rng.capture(), known)
        record.outcome = outcome.for_journal()
        record.replies = self._outbox.arrived()
        record.effects |= self._plain_calls.settled()
        if not replayable and all(call in record.replies for call in record.sent):
            record.type, record.arguments = "answer", None
        self._copier.append_call(record)
        if record.replaces_earlier:
            self._unmade.pop(record.slot, None)
        if record.kind in (Kind.CHANGING, Kind.LATEST) and record.after.keys() - known.keys():
            # The call initialised a new RNG, such as CUDA's. Its first state is not journalled,
            # so checkpoint now.
            self._saves.save_soon()
        elif self._user_object.files.take_need_for_a_save():
            self._saves.save_soon()

    def _scope(self, record: Record, arguments: Arguments | None) -> CallScope:
        def send(address: Address, request: CallRequest) -> Any:
            effects = scope.effects.take_unjournalled() if scope.effects else {}
            if effects or not self._has_intent:
                self._journal_intent(record, arguments, effects)
            self._plain_calls.pass_on(
                [*request.arguments.inputs, *request.arguments.packed.outside]
            )
            number = self._outbox.next_number(address.name, self._state.first_number)
            refs = self._outbox.send(address, request, number)
            scope.sent.append((address.name, number))
            return refs

        def publish(state: Any, keep: int, dtype: str | None) -> Version:
            number = self._state.version_pins.published + len(scope.published)
            version = self._version_store.publish(state, dtype, number, self._writer.position)
            scope.published.append((version.name, keep))
            return version

        scope = CallScope(send, None if record.kind == Kind.READONLY else publish)
        return scope

    def _journal_intent(
        self, record: Record, arguments: Arguments | None, effects: Effects
    ) -> None:
        """Have this call run first after a death, with these effects and its calls' numbers."""
        intent = Record("intent", record.header, record.kind, effects=effects)
        if not self._has_intent:
            if arguments is not None and record.arguments is None:
                record.arguments = arguments.for_journal(in_place=True)
            intent.arguments, intent.before = record.arguments, record.before
        self._writer.append(intent)
        self._has_intent = True

    def _check_state(self, record: Record) -> Exception | None:
        """Prove that the state loads: after a setup, a method's first change, or a new shape."""
        is_first = record.method not in self._checked_methods and record.fingerprint != {}
        if self._fingerprinter.take_new_shape() or is_first or record.kind == Kind.SETUP:
            self._checked_methods.add(record.method)
            return self._saves.check_state()
        return None

    def _keep_answer(self, header: Header, outcome: Outcome) -> None:
        """Keep the outcome of a call that changed no attribute: in memory, if that is enough."""
        after = rng.changes(rng.capture(), self._state.generators)
        size = sum(value.size() for value in outcome.values)
        if after or (self._several_nodes and size > _LARGEST_INLINE_RESULT):
            self._writer.append(
                Record("answer", header, outcome=outcome.for_journal(), after=after)
            )
        else:
            outcome.detach()
            self._unrecorded.setdefault(header.caller, {})[header.number] = header, outcome

    def _journal_answers(self) -> None:
        unrecorded, self._unrecorded = self._unrecorded, {}
        for waiting in unrecorded.values():
            for header, outcome in waiting.values():
                self._writer.append(Record("answer", header, outcome=outcome.for_journal()))
