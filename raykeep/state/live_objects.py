"""Tracks the objects that `__init__` and setup calls build, which a checkpoint fills in place.

A new process builds them again, so a checkpoint can refer to them by key. Whatever is attached to
them (hooks, compiled wrappers, transient attributes) then survives a restore.
"""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from raykeep.checkpoint.sharded import is_dtensor
from raykeep.log import ignoring
from raykeep.state import fsdp
from raykeep.state.attributes import (
    ATOMS,
    ObjectKind,
    attributes_of,
    is_stageable,
    kept_attributes,
    walk,
)
from raykeep.state.plain_values import plain_hashes


@dataclass
class LiveObject:
    key: str
    kind: ObjectKind
    get: Any  # returns the object, or None once the actor has dropped it
    # The attributes that it was built with, and the ids of their values.
    members: dict[str, int]
    atoms: dict[str, Any]  # those of them that are numbers, text or None, with their values
    address: int  # of a tensor's storage when it was built


def _reference(value: Any, kind: ObjectKind) -> Any:
    # `Module.to` swaps a DTensor's contents, which torch refuses if it has a weak reference.
    if not is_dtensor(value) and kind is not ObjectKind.PROCESS_GROUP:
        with ignoring(TypeError):
            return weakref.ref(value)
    return lambda: value


class LiveObjects:
    def __init__(self, *, hold: bool) -> None:
        """With `hold`, objects that the actor drops stay alive until `release`, for a restore."""
        self._by_key: dict[str, LiveObject] = {}
        self._hold = hold
        self._held: list[Any] = []
        self.attributes: set[str] = set()
        self._fingerprints: dict[str, str] = {}

    def add_new(
        self, actor: object, before: dict[int, Any], hashes_before: Mapping[str, str | None]
    ) -> None:
        """Add what a setup call has built, given `walk` and `plain_hashes` from before it."""
        hashes = plain_hashes(kept_attributes(actor))
        self.attributes |= hashes.keys() - hashes_before.keys()
        self._fingerprints |= {n: p for n, p in hashes.items() if p and p != hashes_before.get(n)}
        found = walk(actor)
        if new := fsdp.fsdp_modules(v for n, (_, v, _) in found.items() if n not in before):
            fsdp.reshard(new)
            found = walk(actor)
        for object_id, (path, value, kind) in found.items():
            if object_id in before:
                continue
            key = path
            while key in self._by_key:
                key += "'"
            attributes = attributes_of(value)
            members = {name: id(member) for name, member in attributes.items()}
            atoms = {name: each for name, each in attributes.items() if type(each) in ATOMS}
            address = value.untyped_storage().data_ptr() if is_stageable(value) else 0
            self._by_key[key] = LiveObject(
                key, kind, _reference(value, kind), members, atoms, address
            )
            if self._hold:
                self._held.append(value)

    def unchanged(self, attributes: Mapping[str, Any]) -> list[str]:
        """Name the plain attributes that are as they were built, and forget those that are not."""
        now = plain_hashes({n: attributes[n] for n in self._fingerprints if n in attributes})
        self._fingerprints = {n: p for n, p in self._fingerprints.items() if now.get(n) == p}
        return list(self._fingerprints)

    def release(self) -> None:
        self._hold, self._held = False, []

    def alive(self) -> Iterator[tuple[LiveObject, Any]]:
        pairs = ((live_object, live_object.get()) for live_object in self._by_key.values())
        return (pair for pair in pairs if pair[1] is not None)

    def find(self, key: str | None) -> Any:
        return self._by_key[key].get() if key is not None and key in self._by_key else None
