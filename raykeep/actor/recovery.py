"""Brings an actor back: its setup calls, then its last sound checkpoint, then its journal."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from raykeep.actor import generators, rebuild
from raykeep.actor.book import Book, Record
from raykeep.actor.calls import Arguments
from raykeep.actor.line import Address, Request
from raykeep.actor.methods import Kind
from raykeep.actor.outbox import Replies, refs_for
from raykeep.actor.packing import alike
from raykeep.actor.parts import Parts
from raykeep.actor.performer import setup_identity
from raykeep.actor.saver import read_book
from raykeep.actor.scope import Scope
from raykeep.checkpoint.errors import Damaged
from raykeep.checkpoint.reader import Checkpoint
from raykeep.errors import RaykeepError
from raykeep.store import journal
from raykeep.store.mark import read_mark


class ReplayFailed(Exception):
    """A call that once succeeded raised when it was made again. Another start may do better."""


@dataclass
class Recovered:
    book: Book = field(default_factory=Book)
    intent: Record | None = None  # the call that was running, if it had called other actors
    position: int = 0  # of the checkpoint
    step: int | None = None
    replayed: int = 0
    diverged: Counter[str] = field(default_factory=Counter)
    damage: list[str] = field(default_factory=list)

    def summary(self) -> str:
        start = "started it anew" if self.step is None else f"restored step {self.step}"
        calls = f"{self.replayed} call{'s' * (self.replayed != 1)}"
        return "; ".join([f"{start} and replayed {calls}", *self.warnings(), "no step lost"])

    def warnings(self) -> list[str]:
        return [f"passed over a checkpoint: {error}" for error in self.damage] + [
            f"{method} gave another result than at first in {count} of its replays"
            for method, count in self.diverged.items()
        ]


def recover(parts: Parts) -> Recovered:
    history = parts.history
    starts: list[int | None] = list(reversed(history.checkpoints()))
    if journal.segments(history.journal)[0] == 0:
        starts.append(None)
    damaged: dict[int, Damaged] = {}
    for position in starts:
        try:
            recovered = _Replay(parts).run(position)
        except Damaged as error:
            assert position is not None
            damaged[position] = error
            continue
        for bad, reason in damaged.items():
            # Set aside only now that there is a way without it: the error may have been passing.
            path = history.checkpoint(bad)
            path.rename(path.with_name(f"{path.name}.damaged-{parts.journal.position}"))
            recovered.damage.append(str(reason))
        return recovered
    reasons = "; ".join(map(str, damaged.values())) or f"there is none in {history.path}"
    raise RaykeepError(f"no checkpoint can be loaded: {reasons}")


class _Replay:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._result = Recovered()
        self._replies: Replies = {}
        mark = read_mark(parts.launch.folder)
        self._versions_to_repair = set(mark.versions if mark else ())

    def run(self, position: int | None) -> Recovered:
        parts, result = self._parts, self._result
        result.position = start = position or 0
        checkpoint = None if position is None else Checkpoint(parts.history.checkpoint(position))
        if checkpoint is not None:
            result.book, skeleton = read_book(checkpoint, parts.launch.budget)
            result.step = checkpoint.manifest.layout["step"]
        book = result.book
        skipped = self._look_ahead(start, book)

        parts.pulse.between_calls("while setting up")
        done = self._reuse_or_discard(book)
        for at, record in sorted((book.setups | book.latest).items()):
            if at not in skipped and at not in done:
                self._replay(record, record.before, at)
        if checkpoint is not None:
            parts.pulse.between_calls("while loading its checkpoint")
            performer = parts.performer
            rebuild.restore(
                performer.actor, performer.anchors, checkpoint, skeleton, parts.launch.budget
            )

        parts.pulse.between_calls("while replaying its journal")
        for at, record, size in self._records(start):
            if record.type == "call" and at not in skipped:
                self._replay(record, book.generators | record.before, at)
                result.replayed += record.method != "__init__"
            book.enter(at, record)
            parts.saver.count(record, size)
            result.intent = record if record.type == "intent" else None
        generators.restore(book.generators)
        return result

    def _records(self, start: int) -> Iterator[tuple[int, Record, int]]:
        return (
            (at, Record.decode(data), len(data)) for at, data in self._parts.journal.read(start)
        )

    def _look_ahead(self, start: int, book: Book) -> set[int]:
        """Gathers the replies. Returns the positions of the `latest` calls that are replaced.

        One is not replaced if an ordinary call, which may depend on it, comes before the next.
        """
        for record in (book.setups | book.latest).values():
            self._replies |= record.replies
        skipped = set()
        replaceable = {record.method: at for at, record in book.latest.items()}
        for at, record, _ in self._records(start):
            for call, reply in record.replies.items():
                self._replies.setdefault(call, reply)
            if record.replaces_earlier:
                if record.method in replaceable:
                    skipped.add(replaceable.pop(record.method))
                if record.may_be_skipped:
                    replaceable[record.method] = at
            elif record.type == "call":
                replaceable.clear()
        return skipped

    def _reuse_or_discard(self, book: Book) -> set[int]:
        """A resumed driver has built the object already. Returns the setups that it has made."""
        performer = self._parts.performer
        wanted = [setup_identity(r.header, r.arguments) for r in book.setups.values() if r.header]
        if performer.setups != wanted[: len(performer.setups)]:
            performer.discard()
            gc.collect()
        return set(list(book.setups)[: len(performer.setups)])

    def _replay(self, record: Record, states: generators.States, position: int) -> None:
        assert record.header is not None
        assert record.kind is not None
        assert record.outcome is not None
        generators.restore(states)
        publish = None if record.kind == Kind.READONLY else self._publisher(record, position)
        arguments = Arguments(record.arguments) if record.arguments else None
        outcome, error = self._parts.performer.perform(
            record.header, record.kind, arguments, Scope(self._sender(record), publish)
        )
        if error is not None and not record.outcome.failed:
            raise ReplayFailed(f"{record.method} raised {error!r} when it was replayed") from error
        same_values = all(map(alike, outcome.values, record.outcome.values))
        if outcome.failed != record.outcome.failed or not (outcome.failed or same_values):
            self._result.diverged[record.method] += 1

    def _sender(self, record: Record) -> Callable[[Address, Request], Any]:
        unsent = list(record.sent)

        def send(address: Address, request: Request) -> Any:
            call = next((call for call in unsent if call[0] == address.name), None)
            if call is None:
                raise RaykeepError(f"it calls {address.name} more often than it did at first")
            unsent.remove(call)
            if call in self._replies:
                return refs_for(self._replies[call])
            return self._parts.outbox.send(address, request, call[1])

        return send

    def _publisher(self, record: Record, position: int) -> Callable[[Any, int], Any]:
        names = [name for name, _ in record.published]
        shelf = self._parts.shelf

        def publish(state: Any, keep: int) -> Any:
            if not names:
                raise RaykeepError("it publishes more often than it did at first")
            if (name := names.pop(0)) in self._versions_to_repair:
                shelf.store(name, state, position)
            return shelf.version(name)

        return publish
