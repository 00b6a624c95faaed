"""The journal's records, and the book: all that a checkpoint must remember of them."""

from dataclasses import dataclass, field, replace
from typing import Literal

from raykeep import pickling
from raykeep.calls.messages import Header, Outcome, is_kept_caller
from raykeep.calls.methods import Kind
from raykeep.calls.ordering import numbers_between
from raykeep.calls.outbox import Replies
from raykeep.calls.serialization import Packed
from raykeep.state.rng import RngStates


@dataclass
class Record:
    """`call`: a call that replay makes again. `answer`: a read-only call's outcome. `intent`: a
    call that has begun to call other actors. `note`: replies, a step's end or other news.
    """

    type: Literal["call", "answer", "intent", "note"]
    header: Header | None = None
    kind: Kind | None = None
    arguments: Packed | None = None
    outcome: Outcome | None = None
    seconds: float = 0.0
    # The generators that differ from their last recorded states, before the call and after it.
    before: RngStates = field(default_factory=dict)
    after: RngStates = field(default_factory=dict)
    sent: list[tuple[str, int]] = field(default_factory=list)
    replies: Replies = field(default_factory=dict)
    published: list[tuple[str, int]] = field(default_factory=list)
    loaded: set[str] = field(default_factory=set)
    step: int | None = None
    abandons: str | None = None  # the identity of a call that was undone on every rank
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
    def replaces_earlier(self) -> bool:
        """Whether it makes earlier calls of its method unnecessary."""
        succeeded = self.outcome is not None and not self.outcome.failed
        return self.type == "call" and self.kind == Kind.LATEST and succeeded

    @property
    def may_be_skipped(self) -> bool:
        """A call of its own that had not come back might never be made if this one were not."""
        return self.replaces_earlier and all(call in self.replies for call in self.sent)

    @property
    def versions(self) -> frozenset[str]:
        held = [value for reply in self.replies.values() for value in reply]
        held += [self.arguments] if self.arguments else []
        return frozenset(self.loaded).union(*(each.versions for each in held))


@dataclass
class Pin:
    """Versions that a restore needs, if it starts from a checkpoint before `until`."""

    names: frozenset[str]
    until: int | None
    method: str | None = None  # of the `latest` call that has them, until it is replaced
    followed: bool = False  # by a call that may have depended on that one


@dataclass
class ReplayState:
    generators: RngStates = field(default_factory=dict)
    # By caller:
    floors: dict[str, int] = field(default_factory=dict)
    acked: dict[str, int] = field(default_factory=dict)
    answers: dict[str, dict[int, Outcome]] = field(default_factory=dict)
    # The calls that are made again before a checkpoint loads, by position. __init__ is the first.
    setups: dict[int, Record] = field(default_factory=dict)
    latest: dict[int, Record] = field(default_factory=dict)
    sent: dict[str, int] = field(default_factory=dict)  # how many calls, by target
    first_number: int = 0  # of a call to a target that has had none
    abandoned: set[str] = field(default_factory=set)
    is_rank: bool = False
    longest: dict[str, float] = field(default_factory=dict)  # seconds, by method
    published: int = 0
    recent: list[str] = field(default_factory=list)  # the last few published
    pins: list[Pin] = field(default_factory=list)
    marks: dict[int, int] = field(default_factory=dict)  # positions of the last two, by step

    def enter(self, position: int, record: Record) -> None:
        """The same for a record that was just written and for one that is read back."""
        self.generators |= record.before
        if record.type == "intent":
            return
        if record.type == "call":
            self._enter_call(position, record)
        elif names := record.versions:
            self.pins.append(Pin(names, position + 1))
        self.generators |= record.after
        if record.header is not None and record.outcome is not None:
            self._enter_answer(record.header, record.outcome)
        for target, number in record.sent:
            self.sent[target] = number + 1
        for name, keep in record.published:
            self.published += 1
            self.recent = [*self.recent, name][-keep:]
        if record.seconds:
            self.note_duration(record.method, record.seconds)
        if record.abandons is not None:
            self.abandoned.add(record.abandons)
        if record.step is not None:
            # The driver may die before it writes this step's mark, so the one before counts too.
            self.marks = dict(list((self.marks | {record.step: position + 1}).items())[-2:])

    def note_duration(self, method: str, seconds: float) -> None:
        self.longest[method] = max(self.longest.get(method, 0.0), seconds)

    def _enter_call(self, position: int, record: Record) -> None:
        if record.replaces_earlier:
            self.latest = {at: r for at, r in self.latest.items() if r.method != record.method}
            self.latest[position] = replace(record, before=dict(self.generators))
            for pin in [pin for pin in self.pins if pin.method == record.method]:
                pin.method, pin.until = None, position + 1 if pin.followed else 0
        elif record.kind == Kind.SETUP:
            self.setups[position] = replace(record, before=dict(self.generators))
        if not record.replaces_earlier and self.latest:
            for pin in self.pins:
                pin.followed = True
        if names := record.versions:
            if record.replaces_earlier:
                needed = self.is_rank or not record.may_be_skipped
                self.pins.append(Pin(names, None, record.method, needed))
            else:
                self.pins.append(Pin(names, None if record.kind == Kind.SETUP else position + 1))

    def _enter_answer(self, header: Header, outcome: Outcome) -> None:
        caller = header.caller
        self.floors[caller] = max(self.floors.get(caller, 0), header.floor)
        answers = self.answers.setdefault(caller, {})
        acked = self.acked.get(caller, 0)
        for number in numbers_between(answers, acked, header.acked):
            del answers[number]
        self.acked[caller] = max(acked, header.acked)
        if header.number >= acked:
            answers[header.number] = outcome

    def needed_versions(self, oldest_checkpoint: int) -> set[str]:
        self.pins = [pin for pin in self.pins if pin.until is None or pin.until > oldest_checkpoint]
        return set(self.recent).union(*(pin.names for pin in self.pins))

    def forget_passing_callers(self) -> None:
        """After a resume, only kept actors are the same callers as before."""
        for table in (self.floors, self.acked, self.answers):
            for caller in [caller for caller in table if not is_kept_caller(caller)]:
                del table[caller]
