"""Gives an actor's small plain values back what a fingerprint says that they were.

It works in place, so what is shared stays shared. What it cannot mend it leaves as it is, and a new
fingerprint then shows the difference.
"""

import pickle
from collections import OrderedDict, deque
from enum import Enum
from types import FunctionType, SimpleNamespace
from typing import Any

from raykeep.state import adapters, trees
from raykeep.state.attributes import assign, attributes_of, kind_of, pickles_by_attributes, remove
from raykeep.state.containers import chosen_members
from raykeep.state.fingerprint import Walker, top_level
from raykeep.state.live_objects import LiveObjects
from raykeep.state.surroundings import is_key
from raykeep.state.trees import ABSENT, Fingerprint, Node, Path
from raykeep.util.log import ignoring
from raykeep.util.ownership import is_user_code

_BUILT_IN = {cls.__name__: cls for cls in (list, tuple, dict, set, frozenset, deque, OrderedDict)}
_NOTHING = object()


class _NotPlain(Exception):
    pass


def mend(
    actor: Any, live_objects: LiveObjects, now: Fingerprint, wanted: Fingerprint, spared: set[Path]
) -> None:
    """Change the actor, whose fingerprint is `now`, towards `wanted`. It leaves `spared` alone."""
    names = [key[0] for key in trees.changes(now, wanted) if len(key) == 1]
    ours, theirs = ({name: trees.tree_of(each, name) for name in names} for each in (now, wanted))
    mender, variables = _Mender(Walker(actor, live_objects), spared), live_objects.variables()
    outside = SimpleNamespace(**variables)
    for owner, live in (actor, top_level(actor)), (outside, variables):
        own = [name for name in names if is_key(name) == (owner is outside)]
        mender.attributes(owner, live, {n: ours[n] for n in own}, {n: theirs[n] for n in own}, ())
    if live_objects.surroundings is not None:
        live_objects.surroundings.restore(vars(outside))


class _Mender:
    def __init__(self, walker: Walker, spared: set[Path]) -> None:
        self._walker = walker
        self._spared = spared

    def attributes(
        self,
        owner: Any,
        live: dict[str, Any],
        now: dict[str, Any],
        wanted: dict[str, Any],
        path: Path,
    ) -> None:
        for name in now | wanted:
            ours, theirs = now.get(name, ABSENT), wanted.get(name, ABSENT)
            old = live.get(name, _NOTHING)
            # A module's parameters, buffers and children are in tables of their own.
            is_own = old is _NOTHING or name in attributes_of(owner)
            with ignoring(_NotPlain):
                if theirs != ABSENT:
                    new = self._mended(old, ours, theirs, (*path, name))
                    if new is not old and is_own:
                        assign(owner, {name: new})
                elif (*path, name) not in self._spared and is_own:
                    _require_plain(ours)
                    remove(owner, name)

    def _mended(self, value: Any, now: Any, wanted: Any, path: Path) -> Any:
        """Return `value` mended in place, or else what should replace it."""
        if path in self._spared or trees.encode(now) == trees.encode(wanted):
            return value
        ours, theirs = trees.node(now), trees.node(wanted)
        if ours and theirs and ours[:2] == theirs[:2] and ours.tag != trees.SET:
            if ours.tag == trees.OBJECT:
                if not is_ours_to_set(value):
                    raise _NotPlain
                live = self._walker.attributes(value)
                self.attributes(value, live, ours.by_name(), theirs.by_name(), path)
                return value
            if ours.tag == trees.ADAPTED:
                return self._adapted(value, ours, theirs, path)
            return self._container(value, ours, theirs, path)
        if isinstance(value, Enum) and type(wanted) is tuple and wanted[:2] == now[:2]:
            return type(value).__members__.get(wanted[2], value)
        _require_plain(now)
        new = _built(wanted)
        if isinstance(value, set) and isinstance(new, set):
            value.clear()
            value.update(new)
            return value
        return new

    def _adapted(self, value: Any, now: Node, wanted: Node, path: Path) -> Any:
        adapter = adapters.registered_for(value) or adapters.for_generator(value)
        if adapter is None or adapter.load_into is None:
            raise _NotPlain
        state = self._mended(adapter.save(value), now.members[0], wanted.members[0], (*path, 0))
        adapter.load_into(value, state)
        return value

    def _container(self, value: Any, now: Node, wanted: Node, path: Path) -> Any:
        _, keys, members = chosen_members(value)
        if len(members) != len(now.members) or (now.summary is None) != (wanted.summary is None):
            raise _NotPlain
        # The members from here on are the container's last, or all of a small one.
        first = len(members) - now.summary[2] if now.summary else 0
        if first and len(members) != len(wanted.members):
            raise _NotPlain
        ours = [trees.encode(key) for key in now.keys or now.names]
        theirs = [trees.encode(key) for key in wanted.keys or wanted.names]
        places, names = {key: n for n, key in enumerate(ours)}, now.names
        # A key that differs, such as a new id, takes the member of one that should not be there.
        spare = deque(sorted(places[key] for key in {*ours[first:]} - {*theirs}))
        items = []
        for n in range(first, len(theirs)):
            source = places.get(theirs[n], spare[0] if spare else None)
            key = keys[source] if keys and source is not None else None
            if wanted.keys is not None and theirs[n] not in places:
                key = _built(wanted.keys[n])
                if spare:
                    spare.popleft()
            if source is None:
                items.append((key, _built(wanted.members[n])))
            else:
                trees_ = now.members[source], wanted.members[n]
                items.append((key, self._mended(members[source], *trees_, (*path, names[source]))))
        for n in spare:
            _require_plain(now.members[n])
        return _with_last(value, len(members) - first, items)


def is_ours_to_set(value: Any) -> bool:
    """Say whether a checkpoint would set an object's attributes too, or its user has made it."""
    cls = type(value)
    is_code = isinstance(value, FunctionType) or is_user_code(cls)
    return is_code or kind_of(value) is not None or pickles_by_attributes(cls)


def _with_last(container: Any, count: int, items: list[tuple[Any, Any]]) -> Any:
    """Replace the last `count` members of a container."""
    members = [member for _, member in items]
    if isinstance(container, tuple):
        whole = [*container[: len(container) - count], *members]
        return tuple.__new__(type(container), whole)
    for _ in range(count):
        container.popitem() if isinstance(container, dict) else container.pop()
    if isinstance(container, dict):
        for key, member in items:
            container[key] = member
    else:
        container.extend(members)
    return container


def is_plain(tree: Any) -> bool:
    """Say whether a value can be made from its tree alone, or dropped."""
    with ignoring(_NotPlain):
        _require_plain(tree)
        return True
    return False


def _require_plain(tree: Any) -> None:
    """Refuse to drop what holds more than plain values."""
    if tree != ABSENT:
        _built(tree)


def _built(tree: Any) -> Any:
    if type(tree) is not tuple:
        return tree
    if tree[0] == trees.VALUE:
        return pickle.loads(tree[1])
    found = trees.node(tree)
    if found is None or found.summary is not None or found.type not in _BUILT_IN:
        raise _NotPlain
    members = list(map(_built, found.members))
    if found.keys is None:
        return _BUILT_IN[found.type](members)
    return _BUILT_IN[found.type](zip(map(_built, found.keys), members, strict=True))
