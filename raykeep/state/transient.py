"""Resolves an actor's `transient`, whose entries are attributes, dotted paths or glob patterns."""

import fnmatch
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from raykeep.util.imported import imported

MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
_ABSENT = object()
_WILDCARDS = set("*?[")
_added: dict[int, set[str]] = {}  # by the id of the actor


class Place(NamedTuple):
    """An attribute of an object, or an item of a dict or a list."""

    owner: Any
    name: Any

    def get(self) -> Any:
        if isinstance(self.owner, dict):
            return self.owner.get(self.name, _ABSENT)
        if isinstance(self.owner, list | tuple):
            is_there = isinstance(self.name, int) and self.name < len(self.owner)
            return self.owner[self.name] if is_there else _ABSENT
        return getattr(self.owner, self.name, _ABSENT)

    def set(self, value: Any) -> None:
        if isinstance(self.owner, dict | list):
            self.owner[self.name] = value
        else:
            object.__setattr__(self.owner, self.name, value)


def declared(cls: type) -> set[str]:
    """Return the entries of a class's `transient`, and of its parents'."""
    found = (vars(each).get("transient", ()) for each in cls.__mro__)
    return {name for each in found for name in ([each] if isinstance(each, str) else each)}


@contextmanager
def also_transient(actor: object, names: Iterable[str]) -> Iterator[None]:
    """Add entries for the block, to an object whose class is not raykeep's to change."""
    _added[id(actor)] = set(names)
    try:
        yield
    finally:
        del _added[id(actor)]


def transient_names(actor: object) -> set[str]:
    """Return the attributes and paths that are not kept."""
    names = declared(type(actor)) | _added.get(id(actor), set())
    patterns = {name for name in names if not _WILDCARDS.isdisjoint(name)}
    return names.union(*(_matches(actor, each.split(".")) for each in patterns)) - patterns


def _matches(owner: Any, parts: list[str]) -> Iterator[str]:
    """Yield the dotted paths below `owner` that match a pattern, given as its parts."""
    if isinstance(owner, dict | list | tuple):
        members: Any = owner if isinstance(owner, dict) else range(len(owner))
    else:
        own = getattr(owner, "__dict__", {})
        members = [*own, *(name for table in MODULE_MEMBERS for name in own.get(table, ()))]
    for name in fnmatch.filter(map(str, members), parts[0]):
        if len(parts) == 1:
            yield name
        else:
            yield from (f"{name}.{rest}" for rest in _matches(_place(owner, name).get(), parts[1:]))


def _place(owner: Any, name: str) -> Place:
    torch = imported("torch")
    if torch is not None and isinstance(owner, torch.nn.Module):
        for members in (vars(owner).get(each, ()) for each in MODULE_MEMBERS):
            if name in members:
                return Place(members, name)
    is_index = isinstance(owner, list | tuple) or (isinstance(owner, dict) and name not in owner)
    return Place(owner, int(name) if is_index and name.isdecimal() else name)


def places(actor: object) -> Iterator[tuple[str, Place]]:
    """Yield each transient path that leads to something now, other than the actor's attributes."""
    for path in sorted(transient_names(actor)):
        value = actor
        for name in path.split("."):
            place = _place(value, name)
            if (value := place.get()) is _ABSENT:
                break
        else:
            if place.owner is not actor:
                yield path, place


def omitted(actor: object) -> dict[int, set[Any]]:
    """Return the transient members of the actor's objects, by the id of each owner."""
    found = defaultdict(set)
    for _, place in places(actor):
        found[id(place.owner)].add(place.name)
    return dict(found)
