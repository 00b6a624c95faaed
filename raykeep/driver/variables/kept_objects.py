"""Tells where the script's variables meet the objects of `run.keep`, which restore themselves."""

from collections import deque
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from raykeep.driver.variables import parts
from raykeep.driver.variables.graph import Graph, Limits
from raykeep.driver.variables.loop_state import Epochs, Held, InPlace
from raykeep.driver.variables.outside import ATOMS, attributes_of, is_mutable

Link = tuple[Any, ...]  # a kept object's name, and the attributes or keys that lead on from it
_LONGEST = 1000


def _members_of(owner: Any) -> dict[Any, Any]:
    if isinstance(owner, dict):
        return dict(owner) if len(owner) <= _LONGEST else {}
    return {"value": owner.value} if type(owner) is Held else attributes_of(owner)


def _has_identity(value: Any) -> bool:
    return is_mutable(value) or InPlace.takes(value)


class KeptObjects:
    def __init__(self, kept: Mapping[str, Any], limits: Limits) -> None:
        self._kept, self._limits = kept, limits
        self._links: dict[int, tuple[Any, Link]] = {}
        self.containers: dict[int, Any] = {}  # which they held before a resume loaded them

    def note(self) -> None:
        for name, each in self._kept.items():
            self._links[id(self.resolve(name))] = self.resolve(name), (name,)
            if type(each) is Held and _has_identity(each.value):
                self._links.setdefault(id(each.value), (each.value, (name, "value")))
        inner = (value for value, _ in self.inner().values())
        self.containers = {id(e): e for e in inner if isinstance(e, dict | list | set | deque)}

    def has(self, value: Any) -> bool:
        """Say whether a resume restores this very object, with no help."""
        return id(value) in self._links

    def name_of(self, value: Any) -> str | None:
        link = self._links.get(id(value), (None, ()))[1]
        return link[0] if len(link) == 1 else None

    def covers(self, iterator: Any) -> bool:
        """Say whether a kept object leads to an iterator, and so answers for its place."""
        return id(iterator) in self._reached.places

    @cached_property
    def _reached(self) -> Graph:
        owners = [self.resolve(name) for name in self._kept]
        return Graph({"": [owners, *map(_members_of, owners)]}, self._limits)

    def inner(self) -> dict[int, tuple[Any, Link]]:
        """Return the mutable objects that they hold directly, by id."""
        owners: list[Link] = [(name,) for name, e in self._kept.items() if type(e) is not Epochs]
        owners += [(name, "value") for name, each in self._kept.items() if type(each) is Held]
        return {
            id(value): (value, (*link, key))
            for link in owners
            for key, value in _members_of(self.resolve(*link)).items()
            if type(value) not in ATOMS and type(key) in ATOMS and _has_identity(value)
        }

    def resolve(self, name: str, *keys: Any) -> Any:
        found = each.value if type(each := self._kept[name]) is InPlace else each
        for key in keys:
            found = _members_of(found)[key]
        return found

    def link(self, link: Link, value: Any) -> None:
        """Give a kept object what it shared with a variable, if its load has put a copy there."""
        if link[0] in self._kept:
            owner = self.resolve(*link[:-1])
            (parts.Items if isinstance(owner, dict) else parts.Attributes)(owner).put(
                link[-1], value
            )
