"""Defines the record, which is one entry of an actor's journal."""

from dataclasses import dataclass, field
from typing import Literal

from raykeep import pickling
from raykeep.calls.messages import Header, Outcome
from raykeep.calls.methods import Kind
from raykeep.calls.outbox import Replies
from raykeep.calls.serialization import Packed
from raykeep.state.rng import RngStates


@dataclass
class Record:
    """One journal entry. Its field names are part of the stored format.

    | `type`   | Records                                                      |
    |----------|--------------------------------------------------------------|
    | `call`   | A finished call, which a replay runs again                   |
    | `answer` | The outcome of a call that changed nothing                   |
    | `intent` | A running call, before its first call to another actor       |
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

    def encode(self) -> bytes:
        return pickling.dumps({key: v for key, v in vars(self).items() if v or v == 0})

    @classmethod
    def decode(cls, data: bytes) -> "Record":
        return cls(**pickling.loads(data))

    @property
    def method(self) -> str:
        return self.header.method if self.header else ""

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
        held += [self.arguments] if self.arguments else []
        return frozenset(self.loaded).union(*(each.versions for each in held))
