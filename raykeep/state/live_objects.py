"""Tracks the objects that `__init__` and setup calls build, which a checkpoint fills in place.

A new process builds them again, so a checkpoint can refer to them by key. Whatever is attached to
them (hooks, compiled wrappers, transient attributes) then survives a restore.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from raykeep.checkpoint.sharded import is_dtensor
from raykeep.state import fsdp, hooks, libraries
from raykeep.state.attributes import (
    ATOMS,
    ObjectKind,
    attributes_but,
    attributes_of,
    has_own_state,
    is_stageable,
    kept_attributes,
    walk,
)
from raykeep.state.hooks import Hooks
from raykeep.state.left_out import AsBuilt
from raykeep.state.plain_values import plain_hashes
from raykeep.state.sharing import in_place_objects
from raykeep.state.surroundings import Surroundings, signer_for
from raykeep.state.transient import omitted
from raykeep.util.log import ignoring

# A checkpoint copies these if the new process has not built them.
OPTIONAL_KINDS = (
    ObjectKind.UNRESTORABLE,
    ObjectKind.SETSTATE,
    ObjectKind.LOSSY,
    ObjectKind.CONTAINER,
    ObjectKind.VIEW,
    ObjectKind.GENERATOR,
    ObjectKind.OBJECT,
)
ACTOR = ""  # the key of the actor itself, whose hooks are tracked if it is a module
FollowFile = Callable[[str, bool], tuple[str, str | None]]


@dataclass
class LiveObject:
    key: str
    kind: ObjectKind
    get: Any  # returns the object, or None once the actor has dropped it
    # The attributes that it was built with, and the ids of their values.
    members: dict[str, int]
    atoms: dict[str, Any]  # those of them that are numbers, text or None, with their values
    functions: dict[str, Any]  # weak references to those that are called, as an id can be reused
    hooks: Hooks
    shards: dict[str, Any]  # a module's DTensors, which FSDP swaps out during a forward pass
    address: int  # of a tensor's storage when it was built
    cls: type
    pickled: str | None = None  # a hash of one that cannot be restored in place

    @classmethod
    def of(cls, key: str, value: Any, kind: ObjectKind) -> "LiveObject":
        attributes = attributes_of(value)
        parameters = attributes.get("_parameters", {}) if kind is ObjectKind.MODULE else {}
        functions = {}
        for name in (name for name, each in attributes.items() if callable(each)):
            with ignoring(TypeError):
                functions[name] = weakref.ref(attributes[name])
        return cls(
            key,
            kind,
            _reference(value, kind),
            {name: id(member) for name, member in attributes.items()},
            {name: each for name, each in attributes.items() if type(each) in ATOMS},
            functions,
            hooks.as_built(value),
            {name: each for name, each in parameters.items() if is_dtensor(each)},
            value.untyped_storage().data_ptr() if is_stageable(value) else 0,
            type(value),
            plain_hashes({key: value})[key] if kind is ObjectKind.UNRESTORABLE else None,
        )

    def absorb(self, before: "LiveObject", after: "LiveObject") -> None:
        """Count what a later setup call has done to it as part of how it was built."""
        for name in before.members.keys() | after.members.keys():
            if before.members.get(name) != after.members.get(name):
                for ours, theirs in zip(self._by_name(), after._by_name(), strict=True):
                    ours.pop(name, None)
                    ours.update({name: theirs[name]} if name in theirs else {})
        for name in before.hooks.keys() | after.hooks.keys():
            built, earlier = self.hooks.get(name, {}), before.hooks.get(name, {})
            now = after.hooks.get(name, {}).items()
            self.hooks[name] = {n: hook for n, hook in now if n in built or n not in earlier}
        self.shards |= after.shards
        self.cls = self.cls if after.cls is before.cls else after.cls

    def _by_name(self) -> tuple[dict[str, Any], ...]:
        return self.members, self.atoms, self.functions

    def was_built_with(self, name: str, member: Any) -> bool:
        if type(member) in ATOMS:
            return type(self.atoms.get(name, ...)) is type(member) and self.atoms[name] == member
        if name in self.functions:
            return self.functions[name]() is member
        return self.members.get(name) == id(member)


def _reference(value: Any, kind: ObjectKind) -> Any:
    # `Module.to` swaps a DTensor's contents, which torch refuses if it has a weak reference.
    if not is_dtensor(value) and kind is not ObjectKind.PROCESS_GROUP:
        with ignoring(TypeError):
            return weakref.ref(value)
    return lambda: value


class LiveObjects:
    def __init__(
        self,
        *,
        hold: bool,
        follow_file: FollowFile | None = None,
        surroundings: Surroundings | None = None,
    ) -> None:
        """With `hold`, objects that the actor drops stay alive until `release`, for a restore.

        A capture tells `follow_file` of each file that is mapped for writing.
        """
        self.follow_file = follow_file
        self._by_key: dict[str, LiveObject] = {}
        self._hold = hold
        self._held: list[Any] = []
        self.attributes: set[str] = set()
        # Whether a reference to a transient attribute's value is saved as that attribute's name,
        # even if the value could be copied.
        self.names_transients = False
        self._fingerprints: dict[str, str] = {}
        self.surroundings = surroundings  # or else found after `__init__`
        self.as_built: dict[str, AsBuilt] = {}  # of the objects that save themselves, by key

    def as_they_are(self) -> dict[str, LiveObject]:
        """Describe the objects now, for `absorb` to tell what a setup call has done to them."""
        found = ((each, each.get()) for each in self._by_key.values())
        return {
            e.key: LiveObject.of(e.key, value, e.kind) for e, value in found if value is not None
        }

    def absorb(self, before: Mapping[str, LiveObject]) -> None:
        for key, after in self.as_they_are().items():
            if key in before:
                self._by_key[key].absorb(before[key], after)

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
        self._add(each for number, each in found.items() if number not in before)
        del found  # whose references would count as sharing
        known = {id(value) for _, value in self.alive()} | before.keys()
        surroundings = self.surroundings = self.surroundings or Surroundings(type(actor))
        surroundings.after_setup(actor)
        shared = in_place_objects(actor, surroundings.roots)
        self._add([each for each in shared if id(each[1]) not in known])
        if ACTOR not in self._by_key:
            self._by_key[ACTOR] = LiveObject.of(ACTOR, actor, ObjectKind.MODULE)
        sign = signer_for(actor)
        for key, attributes in self._saving_themselves(actor):
            self.as_built.setdefault(key, AsBuilt()).after_setup(attributes, sign)

    def notice_left_out(self, actor: object) -> None:
        """Note what calls have changed, before a setup call makes it part of the build."""
        sign = signer_for(actor)
        for key, attributes in self._saving_themselves(actor):
            self.as_built[key].notice(attributes, sign)

    def _saving_themselves(self, actor: object) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the key and the attributes of each object that decides itself what is saved."""
        if has_own_state(actor):
            yield ACTOR, kept_attributes(actor)
        left_out = omitted(actor)
        for each, value in self.alive():
            if each.kind in (ObjectKind.STATEFUL, ObjectKind.LOSSY):
                yield each.key, attributes_but(value, left_out)

    def variables(self) -> dict[str, Any]:
        """Return the globals and the like that are kept, by their keys."""
        return self.surroundings.present() if self.surroundings else {}

    def _add(self, found: Iterable[tuple[str, Any, ObjectKind]]) -> None:
        for key, value, kind in found:
            while key in self._by_key:
                key += "'"
            self._by_key[key] = LiveObject.of(key, value, kind)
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
        return (pair for pair in pairs if pair[1] is not None and pair[0].key != ACTOR)

    def release_gathered(self) -> None:
        libraries.release_gathered(value for _, value in self.alive())

    def shards_by_module(self) -> dict[int, dict[str, Any]]:
        return {id(each.get()): each.shards for each in self._by_key.values() if each.shards}

    def entry(self, key: str | None) -> LiveObject | None:
        return None if key is None else self._by_key.get(key)

    def find(self, key: str | None) -> Any:
        return self._by_key[key].get() if key is not None and key in self._by_key else None
