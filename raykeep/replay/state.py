"""Sums up a journal's records, so that a checkpoint can stand in for them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from raykeep.calls.methods import Kind
from raykeep.calls.serialization import Packed
from raykeep.replay.answers import AnswerCache
from raykeep.replay.pins import VersionPins
from raykeep.replay.records import Record
from raykeep.state import trees
from raykeep.state.rng import RngStates
from raykeep.state.trees import Fingerprint


@dataclass
class SetupCalls:
    """The calls that a recovery runs again before it loads a checkpoint, by journal position."""

    # `__init__` is the first. One that a resumed script has added lies between two positions.
    setups: dict[float, Record] = field(default_factory=dict)
    latest: dict[int, Record] = field(default_factory=dict)  # the last of each `latest` method

    def __post_init__(self) -> None:
        self._by_slot = {record.slot: at for at, record in self.latest.items()}

    def add(self, position: int, record: Record, rng_states: RngStates) -> None:
        if record.replaces_earlier:
            self.latest.pop(self._by_slot.get(record.slot, -1), None)
            self._by_slot[record.slot] = position
            self.latest[position] = replace(
                record, before=dict(rng_states), fingerprint=None, digest=None
            )
        elif record.kind == Kind.SETUP:
            self.setups[position] = replace(record, before=dict(rng_states))

    def in_order(self) -> list[tuple[float, Record]]:
        return sorted([*self.setups.items(), *self.latest.items()], key=lambda item: item[0])

    def substitute(self, setups: Mapping[float, Record]) -> None:
        self.setups = dict(sorted((self.setups | dict(setups)).items()))


_PARTS = {"answer_cache": AnswerCache, "setup_calls": SetupCalls, "version_pins": VersionPins}


@dataclass
class ReplayState:
    """What raykeep itself must know of an actor's past. A checkpoint holds it beside the user's.

    The `JournalWriter` applies each record as it is written, and a `Recovery` as it is read back.
    """

    is_rank: bool
    answer_cache: AnswerCache = field(default_factory=AnswerCache)
    setup_calls: SetupCalls = field(default_factory=SetupCalls)
    version_pins: VersionPins = field(default_factory=VersionPins)
    generators: RngStates = field(default_factory=dict)
    sent: dict[str, int] = field(default_factory=dict)  # how many calls it has made, by target
    first_number: int = 0  # of a call to a target that has had none
    abandoned: set[str] = field(default_factory=set)  # the ids of calls undone on every rank
    longest: dict[str, float] = field(default_factory=dict)  # seconds of a call, by method
    marks: dict[int, int] = field(default_factory=dict)  # positions of the last two, by step
    fingerprint: Fingerprint = field(default_factory=dict)  # the last that was journalled
    as_saved: Fingerprint | None = None  # in a checkpoint, that of the state in it
    digest: Fingerprint = field(default_factory=dict)  # the last that was journalled
    digest_as_saved: Fingerprint | None = None
    # And the samples of the tensors that a `state_dict` had returned, which must come back.
    in_state_dicts: frozenset[object] = frozenset()
    code: str | None = None  # the hash of the code that made the last records
    pushes: dict[str, Packed] = field(default_factory=dict)  # each push method's last arguments
    last_changes: dict[str, int] = field(default_factory=dict)  # positions of calls, by method

    def apply(self, position: int, record: Record) -> None:
        self.generators |= record.before
        if record.type == "intent":
            self.version_pins.pin(record.versions if record.effects else frozenset(), position + 1)
            return
        trees.apply(self.fingerprint, record.fingerprint or {})
        trees.apply(self.digest, record.digest or {})
        self.code = record.code or self.code
        if record.setups:
            self.setup_calls.substitute(record.setups)
            for setup in record.setups.values():
                self.version_pins.pin(setup.versions, None)
        if record.type == "call":
            self.setup_calls.add(position, record, self.generators)
            if record.kind == Kind.CHANGING:
                self.last_changes[record.method] = position
            if record.pushes and record.arguments and record.outcome and not record.outcome.failed:
                self.pushes.pop(
                    record.method, None
                )  # so that they stay in the order of their calls
                self.pushes[record.method] = record.arguments
            self.version_pins.add_call(position, record, is_rank=self.is_rank)
        else:
            self.version_pins.pin(record.versions, position + 1)
        self.generators |= record.after
        for header, outcome in record.outcomes:
            self.answer_cache.add(header, outcome)
        for target, number in record.sent:
            self.sent[target] = number + 1
        for name, keep in record.published:
            self.version_pins.add_published(name, keep)
        if record.seconds:
            self.add_duration(record.method, record.seconds)
        if record.abandons is not None:
            self.abandoned.add(record.abandons)
        if record.step is not None:
            # The driver may die before it writes this step's mark, so the one before counts too.
            self.marks = dict(list((self.marks | {record.step: position + 1}).items())[-2:])

    def add_duration(self, method: str, seconds: float) -> None:
        self.longest[method] = max(self.longest.get(method, 0.0), seconds)

    def to_fields(self) -> dict[str, Any]:
        """Return the stored form: one flat dict, keyed by the field names here and in the parts."""
        flat = dict(vars(self))
        for name in _PARTS:
            part = flat.pop(name)
            flat |= {each.name: getattr(part, each.name) for each in fields(part)}
        return flat

    @classmethod
    def from_fields(cls, stored: dict[str, Any], *, is_rank: bool) -> "ReplayState":
        """Undo `to_fields`. A resume may turn a lone actor into a rank, or the reverse."""
        values: dict[str, Any] = stored | {"is_rank": is_rank}
        for name, part in _PARTS.items():
            values[name] = part(**{each.name: values.pop(each.name) for each in fields(part)})
        return cls(**values)
