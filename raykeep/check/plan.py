"""Lists what a restore would write to the objects that a new process has built."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import Any

GONE: Any = type("Gone", (), {"__repr__": lambda _: "nothing"})()  # in a slot that is emptied


class Plan:
    """A trial restore fills it in, in place of changing those objects. They are known by id."""

    def __init__(self) -> None:
        self.built: dict[int, Any] = {}  # the object that each trial copy stands for
        self.copies: dict[int, Any] = {}  # and the other way round
        self.slots: dict[int, dict[Any, Any]] = {}
        self.trusted: dict[int, set[Any]] = {}  # the slots that a `load_state_dict` sees to
        self.shared_dicts: dict[int, Any] = {}  # that a copy would have as its `__dict__`
        self._memory: list[tuple[int, int]] = []
        self._held: list[Any] = []

    def stands_for(self, copy: Any, built: Any) -> None:
        """Note that `built` would be given what `copy` is given."""
        self.built[id(copy)], self.copies[id(built)] = built, copy

    def write(self, owner: Any, slots: Mapping[Any, Any]) -> None:
        self._held.append(owner)
        self.slots.setdefault(id(self.built.get(id(owner), owner)), {}).update(slots)

    def reads_into(self, spans: Iterable[tuple[int, int]]) -> None:
        """Note the addresses, each with a size, whose bytes come back where they are."""
        self._memory = sorted(spans)

    def covers(self, address: int) -> bool:
        at = bisect_right(self._memory, (address, 1 << 62))
        return at > 0 and address < sum(self._memory[at - 1])
