"""Lays out the variables' part of a mark. Both kinds of tuple are stored as plain ones."""

from typing import Any, NamedTuple

from raykeep.calls.serialization import Packed
from raykeep.driver.variables import stamps
from raykeep.driver.variables.outside import ATOMS
from raykeep.driver.variables.paths import Path
from raykeep.state.rng import RngStates

ITERATOR, LINK, ANEW = "iterator", "link", "anew"  # the kinds of change that are no part's


class Header(NamedTuple):
    """Says where a change belongs."""

    path: Path  # of the object, and empty for the loop's own variables
    kind: str  # of its part
    label: str = ""  # of its member
    is_optional: bool = False  # a resumed script may lack that place
    first: int | None = None  # a hash of the plain value that the loop began with
    is_self_fed: bool = True  # the new value may have been computed from that one

    @property
    def whole_path(self) -> Path:
        return (*self.path, self.label) if self.label else self.path


class Stored(NamedTuple):
    headers: list[tuple[Any, ...]]
    contents: Packed  # a pickle for each header
    opening: RngStates  # at `run.steps`, if the loop's iterators may have drawn from them


def hash_of_first(value: Any) -> int | None:
    return stamps.of_item(value) if type(value) in ATOMS else None
