"""Tracks which published versions an actor's replay may need, so that they are not deleted."""

from dataclasses import dataclass, field

from raykeep.calls.methods import Kind
from raykeep.replay.records import Record


@dataclass
class Pin:
    """Versions that a recovery needs if it starts from a checkpoint before position `until`."""

    names: frozenset[str]
    until: int | None  # None if every recovery needs them
    method: str | None = None  # of the `latest` call that has them, until it is replaced
    followed: bool = False  # by a call that may have depended on that one


@dataclass
class VersionPins:
    published: int = 0  # how many versions this actor has published
    recent: list[str] = field(default_factory=list)  # the last few of those
    pins: list[Pin] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._by_slot = {pin.method: pin for pin in self.pins if pin.method is not None}
        self._unfollowed = {slot: pin for slot, pin in self._by_slot.items() if not pin.followed}

    def pin(self, names: frozenset[str], until: int | None) -> None:
        if names:
            self.pins.append(Pin(names, until))

    def add_call(self, position: int, record: Record, *, is_rank: bool) -> None:
        """Pin the versions that a call used, and release those of a `latest` call it replaces."""
        if not record.replaces_earlier:
            while self._unfollowed:
                self._unfollowed.popitem()[1].followed = True
            self.pin(record.versions, None if record.kind == Kind.SETUP else position + 1)
            return
        if pin := self._by_slot.pop(record.slot, None):
            pin.method, pin.until = None, position + 1 if pin.followed else 0
            self._unfollowed.pop(record.slot, None)
        if names := record.versions:
            pin = Pin(names, None, record.slot, is_rank or not record.may_be_skipped)
            self.pins.append(pin)
            self._by_slot[record.slot] = self._unfollowed[record.slot] = pin

    def add_published(self, name: str, keep: int) -> None:
        self.published += 1
        self.recent = [*self.recent, name][-keep:]

    def release(self, oldest_checkpoint: int) -> None:
        """Drop the pins that no recovery can reach any more."""
        self.pins = [pin for pin in self.pins if pin.until is None or pin.until > oldest_checkpoint]

    def needed(self, checkpoint: int) -> set[str]:
        """Return the versions that must stay for a recovery from that position."""
        pins = (pin for pin in self.pins if pin.until is None or pin.until > checkpoint)
        return set(self.recent).union(*(pin.names for pin in pins))
