"""Runs a live call on the user's thread, and journals it before its outcome may leave."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from raykeep.actor.checking.read_check import Keep
from raykeep.actor.process.actor_context import ActorContext
from raykeep.actor.process.user_object import INIT
from raykeep.actor.recovery.recovered import Recovered
from raykeep.actor.running.read_keeper import ReadKeeper, marked
from raykeep.actor.saving.open_journal import OpenJournal
from raykeep.actor.saving.save_scheduler import SaveScheduler
from raykeep.calls.effects import Effects
from raykeep.calls.messages import Arguments, Header, Outcome
from raykeep.calls.methods import READY, Kind
from raykeep.calls.scope import CallScope
from raykeep.calls.serialization import Packed
from raykeep.calls.stream import Address, CallRequest, stream_to
from raykeep.errors import RaykeepError
from raykeep.replay.effects import CallEffects, UnrecordedEffects
from raykeep.replay.records import Record
from raykeep.state import rng
from raykeep.util.log import ignoring
from raykeep.weights.versions import Version


class PushFailed(Exception):
    pass


class CallExecutor:
    def __init__(
        self,
        context: ActorContext,
        journal: OpenJournal,
        saves: SaveScheduler,
        recovered: Recovered,
    ) -> None:
        self._user_object = context.user_object
        self._context = context
        self._plain_calls = context.plain_calls
        self._writer = journal.writer
        self._state = journal.writer.state
        self._fingerprinter = journal.fingerprinter
        self._version_store = journal.version_store
        self._saves = saves
        self._earlier_effects = recovered.effects
        self._unmade = recovered.unmade
        self.reads = ReadKeeper(context, journal, saves)
        self.answers = self.reads.answers
        self._overlap = self.reads.overlap
        self._has_intent = False  # the running call has a record that holds its arguments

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
        if kind != Kind.SETUP and not resumed and not self._overlap.under_way:
            self._saves.before_call()
        with self._in_flight(header), self._context.peers.until_journalled():
            self.answers.drop_acknowledged(header)
            outcome, error = self._run_and_journal(header, kind, arguments, resumed=resumed)
        if not self._overlap.under_way:
            self._saves.after_call()
        return outcome, error

    async def run_overlapping(self, header: Header, arguments: Arguments) -> Outcome:
        """Run an `async` read-only call, beside which others may run whenever it waits."""
        if self._unmade:
            return self._refusal(header)
        overlap = self._overlap
        if not overlap.under_way:
            self._saves.before_call()
        plan = self.reads.before_a_call(header.method, can_replay=False)
        with self._in_flight(header):
            self.answers.drop_acknowledged(header)
            call = overlap.begin(header, plan)
            work = self._user_object.call_overlapping(header, arguments, self._context.retries)
            outcome = await overlap.run(call, work)
        if not overlap.under_way:
            self._saves.after_call()
        return outcome

    def _refusal(self, header: Header) -> Outcome:
        return Outcome.raising(header, RaykeepError(next(iter(self._unmade.values()))))

    def push_again(self, asking: Header) -> None:
        """Repeat the last call of each push method. Only what it changes is journalled.

        An error ends the process, since a peer may be waiting in one of its collectives.
        """
        self._saves.checkpointer.before_read()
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
        self.reads.after_pushing_again(self._state.pushes)

    def recorded_outcome(self, header: Header) -> Outcome:
        """Answer a call that is long over, which Ray makes again to rebuild a lost object."""
        if (outcome := self._writer.find_outcome(header.call_id)) is not None:
            return outcome
        message = f"the result of an old call of {header.method} is lost, and cannot be made again"
        return Outcome.raising(header, RaykeepError(message))

    def forget(self, callers: set[str]) -> None:
        self._state.answer_cache.forget(callers)
        self.answers.forget(callers)

    @contextmanager
    def _in_flight(self, header: Header) -> Iterator[None]:
        usual = self._state.longest.get(header.method)
        self._context.pulse.begin(header.call_id, f"in {header.method}", usual)
        started = time.monotonic()
        try:
            yield
        except asyncio.CancelledError:  # any other ends the process, and the pulse tells where
            self._context.pulse.end(header.call_id, progress=False)
            raise
        self._state.add_duration(header.method, time.monotonic() - started)
        self._context.pulse.end(header.call_id, progress=True)

    def _run_and_journal(
        self, header: Header, kind: Kind, arguments: Arguments | None, *, resumed: bool = False
    ) -> tuple[Outcome, BaseException | None]:
        record = Record("call", header, kind, pushes=header.method in self._user_object.pushes)
        # A rank's read-only call may hold a collective that a peer will need in a recovery.
        replayable = kind != Kind.READONLY or self._state.is_rank or record.pushes
        plan = amid = None
        # What a read-only call writes to a mapped file is still there after a death.
        can_replay = not (record.pushes or self._overlap.under_way or self._user_object.files.files)
        if kind == Kind.READONLY and can_replay and self._is_replayed(header.method):
            record.kind, replayable = Kind.CHANGING, True
        if record.kind != Kind.READONLY:
            self._saves.checkpointer.before_change()
            self.reads.check.forget_unchecked()
        elif header.method != READY:
            plan = self.reads.before_a_call(
                header.method, can_replay=can_replay, may_journal=not resumed
            )
            amid = self._overlap.begin(header, plan) if self._overlap.is_half_changed else None
        in_full = replayable or resumed or (plan is not None and plan.expects_a_replay)
        self._fingerprinter.forget_the_last()
        if in_full:
            try:
                record.arguments = arguments.for_journal(in_place=True) if arguments else None
            except Exception as unstorable:
                outcome = Outcome.raising(header, unstorable)
                with self._context.peers.tracking(header, replayed=False):
                    self.answers.keep(header, outcome)
                return outcome, unstorable
            self.answers.journal()
            self._writer.payloads.begin(record.arguments.payloads() if record.arguments else ())
            record.before = rng.changes(rng.capture(), self._state.generators)

        scope, effects, self._has_intent = self._scope(record, kind, arguments), None, False
        scope.effects = unrecorded = UnrecordedEffects()
        if in_full:
            journal = partial(self._journal_intent, record, arguments)
            effects = CallEffects(header, kind, self._earlier_effects, self._plain_calls, journal)
            scope.effects = effects
        started = time.perf_counter()
        with self._context.peers.tracking(header, replayed=False):
            outcome, error = self._user_object.call(header, kind, arguments, scope)
        record.seconds = time.perf_counter() - started
        if error is not None:
            self._context.peers.check_error(error)
            if self._context.retries(error):
                raise error  # which ends the process, so that the call has not happened
        record.sent, record.published, record.loaded = scope.sent, scope.published, scope.loaded
        record.effects = effects.for_the_record if effects else {}
        record.key, record.given, record.built = scope.key, scope.given, scope.built
        if record.kind != Kind.READONLY:
            return self._end_a_change(record, outcome, error)

        keep = Keep.NOTHING
        if amid is not None:
            keep = self.reads.judge_amid_others(record, amid)
        elif plan is not None:
            can_replay = can_replay and not unrecorded.has_any
            keep = self.reads.check.after(record, {header.method: plan}, can_replay=can_replay)
        if keep in (Keep.REPLAY, Keep.SAVE, Keep.UNCHECKED) and can_replay and not in_full:
            record.arguments = record.arguments or _for_a_replay(arguments, outcome, keep)
        can_replay = can_replay and record.arguments is not None
        return self._end_a_read(
            record, outcome, error, keep, can_replay=can_replay, is_due=in_full or bool(record.sent)
        )

    def _is_replayed(self, method: str) -> bool:
        """Say whether a read-only method has had a call journalled as changing since the last save.

        Then so are its later calls, or a replay would leave an older file than they have written.
        """
        return self._state.last_changes.get(method, -1) >= self._writer.cost.start

    def _end_a_change(
        self, record: Record, outcome: Outcome, error: BaseException | None
    ) -> tuple[Outcome, BaseException | None]:
        header = record.header
        assert header is not None
        if header is INIT and error is not None:
            return outcome, error
        self._store_first(outcome)
        if header is INIT:
            record.code = self._user_object.code
        if record.digest is None:
            required = record.kind == Kind.SETUP or error is not None
            self._fingerprinter.after_call(record, required=required)
        if error is None and (error := self._saves.check_if_due(record)):
            outcome, record.refused = Outcome.raising(header, error), True
        if header is not INIT or error is None:
            self._journal_call(record, outcome, replayable=True)
        return outcome, error

    def _end_a_read(
        self,
        record: Record,
        outcome: Outcome,
        error: BaseException | None,
        keep: Keep,
        *,
        can_replay: bool,
        is_due: bool,
    ) -> tuple[Outcome, BaseException | None]:
        """Journal as much of a read-only call as `keep` asks for, or all of it if that `is_due`."""
        header, has_changed = record.header, bool(record.fingerprint or record.digest)
        assert header is not None
        if has_changed or keep is Keep.REPLAY:
            self._saves.checkpointer.before_change()
            self.answers.journal()
        if keep in (Keep.REPLAY, Keep.SAVE) and can_replay:
            record.kind, record.drawn = Kind.CHANGING, {}
            self.reads.check.forget_unchecked()
            outcome, error = self._end_a_change(record, outcome, error)
        elif has_changed or is_due or can_replay:
            self._store_first(outcome)
            is_settled = error is None and not self._overlap.is_half_changed
            if has_changed and is_settled and (error := self._saves.check_if_due(record)):
                outcome, record.refused = Outcome.raising(header, error), True
            marked(record, keep)
            replayable = self._state.is_rank or record.pushes or (can_replay and record.unchecked)
            self._journal_call(record, outcome, replayable=replayable)
        else:
            if keep is not Keep.NOTHING:
                note = Record("note", fingerprint=record.fingerprint, digest=record.digest)
                note.half_made = record.half_made
                self._writer.append(marked(note, keep))
            self.answers.keep(header, outcome)
        if keep is Keep.SAVE or (keep is Keep.REPLAY and not can_replay):
            self.reads.save()
        return outcome, error

    def _store_first(self, outcome: Outcome) -> None:
        """Begin to store a result, before a capture has FSDP free what it may be a view of."""
        self._writer.payloads.begin([each.payload for each in outcome.values if each.payload])

    def _journal_call(self, record: Record, outcome: Outcome, *, replayable: bool) -> None:
        known = self._state.generators | record.before
        record.after = rng.changes(rng.capture(), known)
        record.outcome = outcome.for_journal()
        record.replies = self._context.outbox.arrived()
        record.effects |= self._plain_calls.settled()
        if not replayable and all(call in record.replies for call in record.sent):
            record.type, record.arguments = "answer", None
        self._saves.copier.append_call(record)
        if record.replaces_earlier:
            self._unmade.pop(record.slot, None)
        if record.kind in (Kind.CHANGING, Kind.LATEST) and record.after.keys() - known.keys():
            # The call initialised a new RNG, such as CUDA's. Its first state is not journalled,
            # so checkpoint now.
            self._saves.save_soon()
        elif self._user_object.files.take_need_for_a_save():
            self._saves.save_soon()

    def _scope(self, record: Record, kind: Kind, arguments: Arguments | None) -> CallScope:
        def send(address: Address, request: CallRequest) -> Any:
            effects = scope.effects.take_unjournalled() if scope.effects else {}
            if effects or not self._has_intent:
                self._journal_intent(record, arguments, effects)
            self._plain_calls.pass_on(
                [*request.arguments.inputs, *request.arguments.packed.outside]
            )
            number = self._context.outbox.next_number(address.name, self._state.first_number)
            refs = self._context.outbox.send(address, request, number)
            scope.sent.append((address.name, number))
            return refs

        def publish(state: Any, keep: int, dtype: str | None) -> Version:
            number = self._state.version_pins.published + len(scope.published)
            version = self._version_store.publish(state, dtype, number, self._writer.position)
            scope.published.append((version.name, keep))
            return version

        scope = CallScope(send, None if kind == Kind.READONLY else publish)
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


def _for_a_replay(arguments: Arguments | None, outcome: Outcome, keep: Keep) -> Packed | None:
    """Pack the arguments of a call that has ended. One that is only unchecked has to be small."""
    assert arguments is not None
    is_large = any(each.payload or each.outside for each in (arguments.packed, *outcome.values))
    if keep is not Keep.UNCHECKED or not (is_large or arguments.inputs):
        with ignoring(Exception):
            return arguments.for_journal(in_place=True)
    return None
