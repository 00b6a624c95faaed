"""Runs live calls on the user's thread, and journals each before its outcome may leave."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from raykeep.actor import generators, versions
from raykeep.actor.book import Book, Record
from raykeep.actor.calls import Arguments, Header, Outcome
from raykeep.actor.capture import Unsaveable, capture
from raykeep.actor.line import Address, Request
from raykeep.actor.methods import Kind
from raykeep.actor.parts import Parts
from raykeep.actor.performer import INIT
from raykeep.actor.save_points import SavePoints
from raykeep.actor.scope import Scope
from raykeep.errors import RaykeepError
from raykeep.store import journal


class Standing(NamedTuple):
    """An actor's part of a step's mark."""

    position: int
    quiet: bool  # it has had no calls of its own under way since it was last asked
    versions: set[str]


class Keeper:
    def __init__(self, parts: Parts, book: Book) -> None:
        self.parts = parts
        self.book = book
        self.saves = SavePoints(parts, book, self._append)
        parts.outbox.counts = dict(book.sent)
        parts.outbox.stirred = bool(book.sent)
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
    ) -> Outcome:
        if kind != Kind.SETUP and not resumed:
            self.saves.after_setup()
        with self._in_flight(header):
            self._drop_acknowledged(header)
            outcome, _ = self._run_alone(header, kind, arguments)
        self.saves.if_due(at_step_end=False)
        return outcome

    async def run_overlapping(self, header: Header, arguments: Arguments) -> Outcome:
        self.saves.after_setup()
        with self._in_flight(header):
            self._drop_acknowledged(header)
            outcome = await self.parts.performer.perform_overlapping(header, arguments)
            self._answer(header, outcome)
        self.saves.if_due(at_step_end=False)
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
                if record.outcome and record.header and record.header.identity == header.identity:
                    return record.outcome
        message = f"the result of an old call of {header.method} is lost, and cannot be made again"
        return Outcome.raising(header, RaykeepError(message))

    @contextmanager
    def _in_flight(self, header: Header) -> Iterator[None]:
        self.parts.pulse.begin(header.identity, f"in {header.method}")
        try:
            yield
        except asyncio.CancelledError:  # any other ends the process, and the pulse tells where
            self.parts.pulse.end(header.identity, progress=False)
            raise
        self.parts.pulse.end(header.identity, progress=True)

    def _run_alone(
        self, header: Header, kind: Kind, arguments: Arguments | None
    ) -> tuple[Outcome, BaseException | None]:
        parts = self.parts
        record = Record("call", header, kind)
        if kind != Kind.READONLY:
            parts.saver.wait()
            try:
                record.arguments = arguments.for_journal() if arguments else None
            except Exception as unjournalled:
                return self._answer(header, Outcome.raising(header, unjournalled)), None
            self._record_answers()
            record.before = generators.changes(generators.capture(), self.book.generators)
        running = self._scope(record, arguments)
        started = time.perf_counter()
        outcome, error = parts.performer.perform(header, kind, arguments, running)
        record.seconds = time.perf_counter() - started
        record.sent, record.published = running.sent, running.published
        record.loaded = running.loaded
        if kind == Kind.READONLY and not record.sent:
            return self._answer(header, outcome), error

        if error is None and kind != Kind.READONLY and (error := self._check(header, kind)):
            outcome = Outcome.raising(header, error)
        if header is INIT and error is not None:
            return outcome, error
        known = self.book.generators | record.before
        record.after = generators.changes(generators.capture(), known)
        record.outcome = outcome.for_journal()
        record.replies = parts.outbox.arrived()
        if kind == Kind.READONLY and all(call in record.replies for call in record.sent):
            record.type, record.arguments = "answer", None
        self._append(record)
        if kind in (Kind.CHANGING, Kind.LATEST) and record.after.keys() - known.keys():
            # It brought a generator into being, whose first state no replay could be given.
            self.saves.blocking()
        return outcome, error

    def _scope(self, record: Record, arguments: Arguments | None) -> Scope:
        parts = self.parts

        def send(address: Address, request: Request) -> Any:
            if not running.sent:
                # After a death this call must be the first to run, or another would reuse the
                # numbers of the calls that it has made.
                if arguments is not None and record.arguments is None:
                    record.arguments = arguments.for_journal()
                intent = Record("intent", record.header, record.kind, record.arguments)
                intent.before = record.before
                self._append(intent)
            number = parts.outbox.counts.get(address.name, 0)
            refs = parts.outbox.send(address, request, number)
            running.sent.append((address.name, number))
            return refs

        def publish(state: Any, keep: int) -> versions.Version:
            name = parts.shelf.name(self.book.published + len(running.published))
            parts.shelf.store(name, state, parts.journal.position)
            running.published.append((name, keep))
            return parts.shelf.version(name)

        running = Scope(send, None if record.kind == Kind.READONLY else publish)
        return running

    def _check(self, header: Header, kind: Kind) -> Unsaveable | None:
        """Finds an attribute that cannot be saved when it first appears, not hours later."""
        if kind == Kind.SETUP or header.method not in self._checked:
            self._checked.add(header.method)
            try:
                capture(self.parts.performer.actor, self.parts.performer.anchors)
            except Unsaveable as error:
                return error
        return None

    def _answer(self, header: Header, outcome: Outcome) -> Outcome:
        """For a call that changed nothing, unless it moved a generator."""
        if after := generators.changes(generators.capture(), self.book.generators):
            self._append(Record("answer", header, outcome=outcome.for_journal(), after=after))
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
                self._append(Record("answer", header, outcome=outcome.for_journal()))

    def _append(self, record: Record) -> None:
        parts = self.parts
        data = record.encode()
        parts.journal.append(data)
        if parts.launch.several_nodes:
            parts.journal.sync()
        self.book.enter(parts.journal.position - 1, record)
        parts.outbox.journalled(record.replies)
        parts.saver.count(record, len(data))

    def stand(self, header: Header, step: int) -> Standing:
        """Make the journal durable for the mark that will say that `step` steps are finished."""
        parts = self.parts
        self._drop_acknowledged(header)
        self.saves.after_setup()
        replies = parts.outbox.arrived()
        if replies or parts.journal.position not in self.book.marks.values():
            self._append(Record("note", replies=replies, step=step))
        parts.journal.sync()
        quiet = not parts.outbox.stirred and not parts.outbox.unanswered()
        parts.outbox.stirred = False
        if quiet:
            self.saves.if_due(at_step_end=True)
        needed = self.book.needed_versions(journal.segments(parts.journal.folder)[0])
        return Standing(parts.journal.position, quiet, needed | versions.held_in_this_process())
