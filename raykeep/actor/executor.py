"""Runs live calls on the user's thread, and journals each before its outcome may leave."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from raykeep.actor.control import MemoryUsage
from raykeep.actor.parts import Parts
from raykeep.actor.save_scheduler import GroupSaveScheduler, SaveScheduler
from raykeep.actor.user_object import INIT
from raykeep.calls.messages import Arguments, Header, Outcome
from raykeep.calls.methods import Kind
from raykeep.calls.scope import CallScope
from raykeep.calls.stream import Address, CallRequest
from raykeep.checkpoint.stateful import is_stateful
from raykeep.distributed.coordinator import Barrier
from raykeep.errors import RaykeepError
from raykeep.replay.state import Record, ReplayState
from raykeep.state import rng
from raykeep.state.live_objects import kept_attributes
from raykeep.store import journal
from raykeep.weights import versions

# Ray keeps a larger result on the node that made it, and makes the call again if that node dies.
_SENT_WITH_THE_REPLY = 64 << 10


class PrepareResult(NamedTuple):
    """An actor's part of a step's mark."""

    position: int
    quiet: bool  # it has had no calls of its own under way since it was last asked
    versions: set[str]
    stateless: bool = False
    usage: MemoryUsage | None = None


class CallExecutor:
    def __init__(self, parts: Parts, book: ReplayState) -> None:
        self.parts = parts
        self.book = book
        book.is_rank = parts.coordinator.size > 0
        self.saves = (GroupSaveScheduler if book.is_rank else SaveScheduler)(
            parts, book, self.append
        )
        parts.outbox.counts = dict(book.sent)
        parts.outbox.had_traffic = bool(book.sent)
        # Read-only outcomes that may yet be asked for again, by caller. They need a place in
        # the journal only when the state is about to change.
        self._unrecorded: dict[str, dict[int, tuple[Header, Outcome]]] = {}
        self._checked: set[str] = set()

    def initialise(self) -> None:
        _, error = self._run_alone(INIT, Kind.SETUP, None)
        if error is not None:
            raise error

    def run(
        self, header: Header, kind: Kind, arguments: Arguments, *, resumed: bool = False
    ) -> tuple[Outcome, BaseException | None]:
        if kind != Kind.SETUP and not resumed:
            self.saves.before_call()
        with self._in_flight(header):
            self._drop_acknowledged(header)
            outcome, error = self._run_alone(header, kind, arguments)
        self.saves.after_call()
        return outcome, error

    async def run_overlapping(self, header: Header, arguments: Arguments) -> Outcome:
        self.saves.before_call()
        with self._in_flight(header):
            self._drop_acknowledged(header)
            outcome = await self.parts.performer.perform_overlapping(header, arguments)
            self._answer(header, outcome)
        self.saves.after_call()
        return outcome

    def recall(self, header: Header) -> Outcome:
        """For a call that is long over, which Ray makes again to rebuild a lost object."""
        folder = self.parts.journal.folder
        for first in reversed(journal.segments(folder)):
            try:
                records = list(map(Record.decode, journal.read_segment(folder, first)))
            except FileNotFoundError:  # pruned meanwhile
                continue
            for record in records:
                if record.outcome and record.header and record.header.call_id == header.call_id:
                    return record.outcome
        message = f"the result of an old call of {header.method} is lost, and cannot be made again"
        return Outcome.raising(header, RaykeepError(message))

    @contextmanager
    def _in_flight(self, header: Header) -> Iterator[None]:
        self.parts.pulse.begin(
            header.call_id, f"in {header.method}", self.book.longest.get(header.method)
        )
        started = time.monotonic()
        try:
            yield
        except asyncio.CancelledError:  # any other ends the process, and the pulse tells where
            self.parts.pulse.end(header.call_id, progress=False)
            raise
        self.book.note_duration(header.method, time.monotonic() - started)
        self.parts.pulse.end(header.call_id, progress=True)

    def _run_alone(
        self, header: Header, kind: Kind, arguments: Arguments | None
    ) -> tuple[Outcome, BaseException | None]:
        parts = self.parts
        record = Record("call", header, kind)
        # A rank's read-only call may hold a collective that a peer will need in a recovery.
        replayable = kind != Kind.READONLY or self.book.is_rank
        if kind != Kind.READONLY:
            parts.saver.wait()
        if replayable:
            try:
                record.arguments = arguments.for_journal() if arguments else None
            except Exception as unjournalled:
                with parts.during(header, replayed=False):
                    return self._answer(header, Outcome.raising(header, unjournalled)), unjournalled
            self._record_answers()
            record.before = rng.changes(rng.capture(), self.book.generators)
        running = self._scope(record, arguments)
        started = time.perf_counter()
        with parts.during(header, replayed=False):
            outcome, error = parts.performer.perform(header, kind, arguments, running)
        record.seconds = time.perf_counter() - started
        if error is not None and parts.peers is not None:
            parts.peers.vouch_for(error)
        record.sent, record.published = running.sent, running.published
        record.loaded = running.loaded
        if not replayable and not record.sent:
            return self._answer(header, outcome), error

        if error is None and kind != Kind.READONLY and (error := self._check(header, kind)):
            outcome = Outcome.raising(header, error)
        if header is INIT and error is not None:
            return outcome, error
        known = self.book.generators | record.before
        record.after = rng.changes(rng.capture(), known)
        record.outcome = outcome.for_journal()
        record.replies = parts.outbox.arrived()
        if not replayable and all(call in record.replies for call in record.sent):
            record.type, record.arguments = "answer", None
        self.append(record)
        if kind in (Kind.CHANGING, Kind.LATEST) and record.after.keys() - known.keys():
            # It brought a generator into being, whose first state no replay could be given.
            self.saves.at_once()
        return outcome, error

    def _scope(self, record: Record, arguments: Arguments | None) -> CallScope:
        parts = self.parts

        def send(address: Address, request: CallRequest) -> Any:
            if not running.sent:
                # After a death this call must be the first to run, or another would reuse the
                # numbers of the calls that it has made.
                if arguments is not None and record.arguments is None:
                    record.arguments = arguments.for_journal()
                intent = Record("intent", record.header, record.kind, record.arguments)
                intent.before = record.before
                self.append(intent)
            number = parts.outbox.counts.get(address.name, self.book.first_number)
            refs = parts.outbox.send(address, request, number)
            running.sent.append((address.name, number))
            return refs

        def publish(state: Any, keep: int) -> versions.Version:
            number = self.book.published + len(running.published)
            version = parts.shelf.publish(state, number, parts.journal.position)
            running.published.append((version.name, keep))
            return version

        running = CallScope(send, None if record.kind == Kind.READONLY else publish)
        return running

    def _check(self, header: Header, kind: Kind) -> Exception | None:
        if kind == Kind.SETUP or header.method not in self._checked:
            self._checked.add(header.method)
            return self.saves.check()
        return None

    def _answer(self, header: Header, outcome: Outcome) -> Outcome:
        """For a call that changed nothing, unless it moved a generator."""
        after = rng.changes(rng.capture(), self.book.generators)
        size = sum(len(value.data) for value in outcome.values)
        if after or (self.parts.several_nodes and size > _SENT_WITH_THE_REPLY):
            self.append(Record("answer", header, outcome=outcome.for_journal(), after=after))
        else:
            self._unrecorded.setdefault(header.caller, {})[header.number] = header, outcome
        return outcome

    def _drop_acknowledged(self, header: Header) -> None:
        waiting = self._unrecorded.get(header.caller, {})
        while waiting and (oldest := next(iter(waiting))) < header.acked:
            del waiting[oldest]

    def _record_answers(self) -> None:
        unrecorded, self._unrecorded = self._unrecorded, {}
        for waiting in unrecorded.values():
            for header, outcome in waiting.values():
                self.append(Record("answer", header, outcome=outcome.for_journal()))

    def append(self, record: Record) -> None:
        parts = self.parts
        data = record.encode()
        parts.journal.append(data)
        self.book.enter(parts.journal.position - 1, record)
        parts.outbox.journalled(record.replies)
        parts.saver.count(record, len(data))

    def save(self, meeting: Barrier) -> bool | None:
        """Whether the save succeeded. None if it must be asked for again."""
        return self.saves.on_demand() if self.parts.coordinator.meet(meeting) else None

    def stand(self, header: Header, step: int, meeting: Barrier) -> PrepareResult:
        """Make the journal durable for the mark that will say that `step` steps are finished."""
        parts, coordinator = self.parts, self.parts.coordinator
        self._drop_acknowledged(header)
        if not coordinator.meet(meeting):
            return PrepareResult(0, False, set())
        self.saves.before_call()
        replies = parts.outbox.arrived()
        news = bool(replies) or parts.journal.position not in self.book.marks.values()
        if coordinator.agree(lambda: news, any):
            self.saves.align()
            self.append(Record("note", replies=replies, step=step))
            if parts.peers is not None:
                parts.peers.met(parts.journal.position)
        parts.journal.sync()
        quiet = not parts.outbox.had_traffic and not parts.outbox.unanswered()
        parts.outbox.had_traffic = False
        if coordinator.agree(lambda: quiet, all):
            self.saves.at_step_end()
        needed = self.book.needed_versions(journal.segments(parts.journal.folder)[0])
        actor = parts.performer.actor
        stateless = not kept_attributes(actor) and not is_stateful(actor)
        needed |= versions.held_in_this_process()
        return PrepareResult(parts.journal.position, quiet, needed, stateless)
