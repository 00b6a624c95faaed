"""Brings an actor back: its setup calls, then its last sound checkpoint, then its journal."""

import gc
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from raykeep.actor.checkpointer import read_replay_state
from raykeep.actor.parts import Parts
from raykeep.actor.user_object import setup_identity
from raykeep.calls.messages import Arguments
from raykeep.calls.methods import Kind
from raykeep.calls.outbox import Replies, refs_for
from raykeep.calls.scope import CallScope
from raykeep.calls.serialization import are_equal
from raykeep.calls.stream import Address, CallRequest
from raykeep.checkpoint.errors import Damaged
from raykeep.checkpoint.reader import Checkpoint
from raykeep.errors import RaykeepError
from raykeep.replay.resize import Resize
from raykeep.replay.skips import SkipPlan, agreed
from raykeep.replay.state import Record, ReplayState
from raykeep.state import restore, rng
from raykeep.state.blocks import LoadedBlocks
from raykeep.store import journal
from raykeep.store.actor_records import LOADING, REPLAYING, SETTING_UP
from raykeep.store.mark import read_mark


class ReplayFailed(Exception):
    """A call that once succeeded raised when it was made again. Another start may do better."""


@dataclass
class Recovered:
    book: ReplayState = field(default_factory=ReplayState)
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


def recover(parts: Parts, resize: Resize | None = None) -> Recovered:
    """A group's ranks do this together, and start from the same checkpoint."""
    history = parts.history

    def choices(whole_journals: list[bool]) -> tuple[list[int | None], int]:
        starts: list[int | None] = list(reversed(history.checkpoints()))
        if resize is not None:  # no journal can be replayed at another size
            return [parts.journal.position], 0
        mark = None if parts.is_rehearsal else read_mark(parts.launch.folder)
        cut = mark.positions.get(parts.identity.name, 0) if mark else 0
        return [*starts, None] if all(whole_journals) else starts, cut

    starts, cut = parts.coordinator.agree(
        lambda: journal.segments(history.journal)[0] == 0, choices
    )
    damaged: dict[int | None, Damaged] = {}
    for position in starts:
        try:
            recovered = _Replay(parts, cut if parts.coordinator.size else math.inf, resize).run(
                position
            )
        except Damaged as error:
            damaged[position] = error
            continue
        for bad, reason in damaged.items():
            # Set aside only now that there is a way without it: the error may have been passing.
            path = history.checkpoint(bad or 0)
            if parts.identity.rank == 0 and (taken := parts.lease.take_in(path)):
                parts.lease.put(taken, path.with_name(taken.name.replace(".", ".damaged-")))
            recovered.damage.append(str(reason))
        return recovered
    reasons = "; ".join(map(str, damaged.values())) or f"there is none in {history.path}"
    raise RaykeepError(f"no checkpoint can be loaded: {reasons}")


class _Replay:
    def __init__(self, parts: Parts, cut: float, resize: Resize | None) -> None:
        self._parts = parts
        self._cut = cut
        self._resize = resize
        self._result = Recovered()
        self._checkpoint: Checkpoint | None = None
        self._replies: Replies = {}
        self._abandoned = set(parts.peers.abandoned if parts.peers else ())
        self._last_met = 0
        mark = read_mark(parts.launch.folder)
        self._versions_to_repair = set(mark.versions if mark else ())

    def run(self, position: int | None) -> Recovered:
        parts, result, performer = self._parts, self._result, self._parts.performer
        result.position = start = position or 0
        skips = parts.coordinator.each(lambda: self._prepare(position))
        skipped = skips.positions(parts.coordinator.agree(skips.proposal, agreed))
        book = result.book

        parts.pulse.between_calls(SETTING_UP)
        done = self._reuse_or_discard(book)
        self._met(0)
        for at, record in sorted((book.setups | book.latest).items()):
            if at not in skipped and at not in done:
                self._replay(record, record.before, at)
        if (checkpoint := self._checkpoint) is not None:
            parts.pulse.between_calls(LOADING)
            load = partial(LoadedBlocks, performer.live_objects, checkpoint, parts.launch.budget)
            loaded = parts.coordinator.each(partial(load, resized=self._resize is not None))
            restore.restore(performer.actor, loaded, self._skeleton)

        parts.pulse.between_calls(REPLAYING)
        self._met(start)
        for at, record, size in self._records(start):
            if record.type == "call" and at not in skipped:
                self._replay(record, book.generators | record.before, at)
                result.replayed += record.method != "__init__"
            book.enter(at, record)
            parts.saver.count(record, size)
            result.intent = record if record.type == "intent" else None
            if record.step is not None:
                self._met(at + 1)
        rng.restore(book.generators)
        return result

    def _met(self, position: int) -> None:
        if self._parts.peers is not None:
            self._parts.peers.met(position)

    def _prepare(self, position: int | None) -> SkipPlan:
        """Reads the book, and looks ahead in the journal."""
        parts, result, resize = self._parts, self._result, self._resize
        if position is not None:
            path, rank = parts.history.checkpoint(position), parts.identity.rank
            source = rank if resize is None else resize.source(rank)
            self._checkpoint = Checkpoint(path, source, whole=resize is not None)
            result.book, self._skeleton = read_replay_state(self._checkpoint, parts.launch.budget)
            result.step = self._checkpoint.manifest.layout["step"]
            if resize is not None:
                resize.adapt(result.book, rank, position)
        book, self._last_met = result.book, position or 0
        book.is_rank = parts.coordinator.size > 0
        for record in (book.setups | book.latest).values():
            self._replies |= record.replies
        if parts.coordinator.size:
            self._abandoned |= {
                r.abandons for _, r, _ in self._records(position or 0) if r.abandons
            }
        skips = SkipPlan(book, self._cut)
        for at, record, _ in self._records(position or 0):
            if record.resized:
                raise Damaged(f"checkpoint {position} is from another number of ranks")
            for call, reply in record.replies.items():
                self._replies.setdefault(call, reply)
            self._last_met = self._last_met if record.step is None else at + 1
            skips.see(at, record)
        return skips

    def _records(self, start: int) -> Iterator[tuple[int, Record, int]]:
        for at, data in self._parts.journal.read(start):
            record = Record.decode(data)
            if record.type == "call" and record.header and record.header.call_id in self._abandoned:
                record.type, record.arguments = "answer", None
            yield at, record, len(data)

    def _reuse_or_discard(self, book: ReplayState) -> set[int]:
        """A resumed driver has built the object already. Returns the setups that it has made."""
        performer = self._parts.performer
        wanted = [setup_identity(r.header, r.arguments) for r in book.setups.values() if r.header]
        differs = performer.setups != wanted[: len(performer.setups)]
        if self._parts.coordinator.agree(lambda: differs, any):
            performer.discard()
            gc.collect()
        return set(list(book.setups)[: len(performer.setups)])

    def _replay(self, record: Record, states: rng.RngStates, position: int) -> None:
        assert record.header is not None
        assert record.kind is not None
        assert record.outcome is not None
        rng.restore(states)
        parts = self._parts
        publish = None if record.kind == Kind.READONLY else self._publisher(record, position)
        arguments = Arguments(record.arguments) if record.arguments else None
        with parts.during(record.header, replayed=True):
            outcome, error = parts.performer.perform(
                record.header, record.kind, arguments, CallScope(self._sender(record), publish)
            )
        if error is not None and parts.peers is not None:
            parts.peers.vouch_for(error)
            if record.outcome.failed and position >= self._last_met:
                parts.peers.settle(record.outcome, repr(error))
        if record.kind == Kind.READONLY and error is None:
            return  # its result may rightly differ, as a process's id does
        if error is not None and not record.outcome.failed:
            raise ReplayFailed(f"{record.method} raised {error!r} when it was replayed") from error
        same_values = all(map(are_equal, outcome.values, record.outcome.values))
        if outcome.failed != record.outcome.failed or not (outcome.failed or same_values):
            self._result.diverged[record.method] += 1

    def _sender(self, record: Record) -> Callable[[Address, CallRequest], Any]:
        unsent = list(record.sent)

        def send(address: Address, request: CallRequest) -> Any:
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
            name = names.pop(0)
            number, needed = int(name.rpartition(".")[2]), name in self._versions_to_repair
            return shelf.publish(state, number, position, needed=needed)

        return publish
