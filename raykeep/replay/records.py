"""Defines the record, which is one entry of an actor's journal."""

import io
import pickletools
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from raykeep.calls.effects import Effects
from raykeep.calls.messages import Header, Outcome
from raykeep.calls.methods import Kind
from raykeep.calls.outbox import Replies
from raykeep.calls.payload import Payload
from raykeep.calls.serialization import Packed
from raykeep.replay import payload_files
from raykeep.state import trees
from raykeep.state.rng import RngStates
from raykeep.state.trees import Changes, Fingerprint
from raykeep.state.trees import Path as StatePath
from raykeep.upgrades.journal import add_later_fields
from raykeep.util import pickling, secret_references


@dataclass
class Record:
    """One journal entry. Its field names are part of the stored format.

    | `type`   | Records                                                      |
    |----------|--------------------------------------------------------------|
    | `call`   | A finished call, which a replay runs again                   |
    | `answer` | The outcome of a read-only call, with its plain changes      |
    | `intent` | A running call that calls another actor, or has had an effect |
    | `note`   | Replies from other actors, the end of a step, or other news  |
    """

    type: Literal["call", "answer", "intent", "note"]
    header: Header | None = None
    kind: Kind | None = None
    arguments: Packed | None = None
    outcome: Outcome | None = None
    seconds: float = 0.0
    # The RNG states that differ from their last recorded values, before the call and after it.
    before: RngStates = field(default_factory=dict)
    after: RngStates = field(default_factory=dict)
    sent: list[tuple[str, int]] = field(default_factory=list)
    replies: Replies = field(default_factory=dict)
    published: list[tuple[str, int]] = field(default_factory=list)
    loaded: set[str] = field(default_factory=set)
    step: int | None = None
    abandons: str | None = None  # the id of a call that was undone on every rank
    resized: bool = False  # the records before it are from another number of ranks
    effects: Effects = field(default_factory=dict)  # of this call or of earlier ones
    key: str | None = None  # of a `latest` call that has one
    fingerprint: Changes | None = None  # of the state after it; None if none was taken
    refused: bool = False  # it returned, but its state could not be saved: its outcome is an error
    given: dict[str, Fingerprint] | None = None  # each argument of a setup call, if recorded
    built: dict[str, Any] | None = None  # more of that call: see `SetupNotes`
    changed: bool = False  # a resume has changed the state here, in a way that no replay repeats
    code: str | None = None  # the hash of the code that makes the records from here on
    # The setup calls of a resumed script, which take the place of those at these positions.
    setups: "dict[float, Record]" = field(default_factory=dict)
    pushes: bool = False  # it is a read-only call that has sent weights to servers
    digest: Changes | None = None  # beside the fingerprint; None if none was taken
    copy: str | None = None  # names the copy of the state after it, in the fast tier
    # Of read-only calls:
    unchecked: bool = False  # it may have changed more than its fingerprint, if any, says
    drawn: dict[StatePath, Any] = field(default_factory=dict)  # states of the actor's generators
    answers: list[tuple[Header, Outcome]] = field(default_factory=list)  # of overlapping calls
    half_made: str = ""  # what they have changed, if calls still under way may have had a part

    def encode(self, name_of: Callable[[Payload], str]) -> bytes:
        """Pickle it, with each payload as the name of its file."""
        stored = {key: v for key, v in vars(self).items() if v or (v == 0 and v is not False)}
        if self.fingerprint is not None:
            stored["fingerprint"] = self.fingerprint
        if self.digest is not None:
            stored["digest"] = self.digest
        _RecordPickler(stream := io.BytesIO(), name_of).dump(stored)
        return secret_references.referring(stream.getvalue())

    @classmethod
    def decode(cls, data: bytes, journal: Path) -> "Record":
        token = _journal.set(journal)
        try:
            record = cls(**pickling.loads(secret_references.resolved(data)))
        finally:
            _journal.reset(token)
        add_later_fields(record.setups.values())
        return record

    @staticmethod
    def type_of(data: bytes) -> str:
        """Read an encoded record's `type`, which is its first field, without unpickling it."""
        texts = (each for _, each, _ in pickletools.genops(data) if isinstance(each, str))
        return next(texts) if next(texts) == "type" else "call"

    @property
    def method(self) -> str:
        return self.header.method if self.header else ""

    @property
    def slot(self) -> str:
        """What is equal for the `latest` calls that replace one another."""
        return self.method if self.key is None else f"{self.method}[{self.key}]"

    @property
    def outcomes(self) -> list[tuple[Header, Outcome]]:
        """Every call that it answers."""
        own = [(self.header, self.outcome)] if self.header and self.outcome else []
        return own + self.answers

    @property
    def is_optional(self) -> bool:
        """Whether it is a call that is made again only in case it has changed something."""
        is_answered = all(call in self.replies for call in self.sent)
        return self.type == "call" and self.unchecked and is_answered

    @property
    def call_id(self) -> str | None:
        return self.header.call_id if self.header else None

    @property
    def replaces_earlier(self) -> bool:
        """Whether it makes earlier calls of its method unnecessary."""
        succeeded = self.outcome is not None and not self.outcome.failed
        return self.type == "call" and self.kind == Kind.LATEST and succeeded

    @property
    def may_be_skipped(self) -> bool:
        """Whether a later call may replace it. Not if one of its own calls is still unanswered."""
        return self.replaces_earlier and all(call in self.replies for call in self.sent)

    @property
    def versions(self) -> frozenset[str]:
        held = [value for reply in self.replies.values() for value in reply]
        held += [value for effect in self.effects.values() for value in effect.values]
        held += [self.arguments] if self.arguments else []
        return frozenset(self.loaded).union(*(each.versions for each in held))

    @property
    def payload_bytes(self) -> int:
        held = [value for reply in self.replies.values() for value in reply]
        held += [value for effect in self.effects.values() for value in effect.values]
        held += [value for _, outcome in self.outcomes for value in outcome.values]
        held += filter(None, [self.arguments])
        large = (each for each in held if each.payload or each.outside)
        return sum(payload.size for each in large for payload in each.payloads())


class _RecordPickler(pickling.Pickler):
    def __init__(self, stream: io.BytesIO, name_of: Callable[[Payload], str]) -> None:
        super().__init__(stream, protocol=5)
        self._name_of = name_of

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Payload):
            return _payload_file, (self._name_of(value),)
        return pickling.reduce_by_name(value)


_journal: ContextVar[Path] = ContextVar("raykeep_journal")


def _payload_file(name: str) -> Payload:
    return payload_files.read(_journal.get(), name)


def built_by(setups: Iterable[Record]) -> Fingerprint:
    """Return the fingerprint of what these setup calls built."""
    built: Fingerprint = {}
    for record in setups:
        trees.apply(built, record.fingerprint or {})
    return built
