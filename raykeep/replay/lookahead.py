"""Reads the journal once before a replay, for what the replay must know in advance."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from raykeep.calls.effects import Effects
from raykeep.calls.methods import Kind
from raykeep.calls.outbox import Replies
from raykeep.checkpoint.errors import Damaged
from raykeep.replay.records import Record
from raykeep.replay.skips import SkipPlan
from raykeep.replay.state import ReplayState
from raykeep.store.journal import read_records


class Lookahead:
    """Covers the records in `span`, where `state` is that of the checkpoint at its start."""

    def __init__(
        self, journal: Path, span: range, state: ReplayState, cut: float, abandoned: Iterable[str]
    ) -> None:
        self._journal = journal
        self._span = span
        self._abandoned = set(abandoned)
        # A reply may be recorded long after the call that asked for it.
        self.replies: Replies = {}
        self.effects: Effects = {}
        self.first_with_effects = span.start  # they are recorded from the first `code` on
        self.last_barrier = span.start  # the position after the last step's end
        self.last_digest = span.start  # and after the last record that has every byte's hash
        self.skips = SkipPlan(state, cut)
        self.setups = dict(state.setup_calls.setups)  # all of them, as a resume last gave them
        self.code = state.code  # of the last record
        self.published = state.version_pins.published  # versions, by its end
        self.ends_in_a_call = False  # which had reached outside its actor
        self.codes: set[str] = set()  # that made the changing calls

        for _, record in state.setup_calls.in_order():
            self.replies |= record.replies
            self.effects |= record.effects
        if state.is_rank:
            self._abandoned |= {each.abandons for _, each, _ in self.records() if each.abandons}
        for position, record, _ in self.records():
            if record.resized:
                raise Damaged(f"checkpoint {span.start} is from another number of ranks")
            if record.changed:
                raise Damaged(f"checkpoint {span.start} is from before a change of settings")
            self._add(position, record)

    def _add(self, position: int, record: Record) -> None:
        for call, reply in record.replies.items():
            self.replies.setdefault(call, reply)
        self.effects |= {
            k: e for k, e in record.effects.items() if e.values or k not in self.effects
        }
        if self.code is None:
            self.first_with_effects = position + 1
        if record.step is not None:
            self.last_barrier = position + 1
        if record.digest is not None and record.fingerprint is not None:
            self.last_digest = position + 1
        self.skips.add(position, record)
        self.published += len(record.published)
        self.ends_in_a_call = record.type == "intent"
        self.code = record.code or self.code
        if record.type == "call" and record.kind == Kind.SETUP:
            self.setups[position] = record
        elif record.type == "call" and record.kind == Kind.CHANGING and self.code is not None:
            self.codes.add(self.code)
        self.substitute(record.setups)

    def substitute(self, setups: Mapping[float, Record]) -> None:
        if setups:
            self.setups = dict(sorted((self.setups | dict(setups)).items()))
        for record in setups.values():
            self.effects |= record.effects

    def records(self) -> Iterator[tuple[int, Record, int]]:
        """Yield each record with its position and size. An abandoned call is only its answer."""
        for position, data in read_records(self._journal, self._span.start, self._span.stop):
            record = Record.decode(data, self._journal)
            if record.type == "call" and record.call_id in self._abandoned:
                record.type, record.arguments, record.fingerprint = "answer", None, None
            yield position, record, len(data)
