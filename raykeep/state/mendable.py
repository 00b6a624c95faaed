"""Says which of a call's changes a replay can make from the record alone, without that call.

Those are the ones that `mending` is sure to manage, and draws from random generators.
"""

from collections.abc import Iterable
from enum import Enum
from functools import partial
from typing import Any

from raykeep.state import adapters, trees
from raykeep.state.capture import may_come_back
from raykeep.state.containers import chosen_members
from raykeep.state.fingerprint import Taken, Walker, roots
from raykeep.state.live_objects import LiveObjects
from raykeep.state.mending import is_ours_to_set, is_plain
from raykeep.state.samples import Sample
from raykeep.state.trees import ABSENT, Changes, Fingerprint, Node, Path


class Mendable:
    """Judges the changes from the fingerprint `old` to `taken`, which is of the present state."""

    def __init__(
        self, actor: Any, live_objects: LiveObjects, old: Fingerprint, taken: Taken
    ) -> None:
        self._walker, self._top = Walker(actor, live_objects), roots(actor, live_objects)
        self._may_come_back = partial(may_come_back, actor, live_objects)
        self._kept: dict[Path, bool] = {}  # the attributes of objects that save themselves
        self._old, self._taken = old, taken
        # The states of the generators that hold an array, which a fingerprint only samples.
        self.drawn: dict[Path, Any] = {}

    def left_over(self, changes: Changes) -> list[Path]:
        """Return the paths of the changes that only the call itself can make again."""
        old, new = self._old, self._taken.fingerprint
        found = [
            key
            for key in changes
            if len(key) == 1
            and not self._is_left_out(key)
            and not (key[0] in self._top and self._can_mend_attribute(key[0]))
        ]
        moved = (k for k in changes if len(k) > 1 and not _is_same(old.get(k), new.get(k)))
        return found + self.of_tensors(key[1:] for key in moved)

    def of_tensors(self, paths: Iterable[Path]) -> list[Path]:
        """Return those of these changed tensors and hashed values that are no generator's."""
        return [path for path in paths if not (self._is_left_out(path) or self._is_drawn(path))]

    def _is_drawn(self, path: Path) -> bool:
        new = self._taken.fingerprint
        if found := _generator_on(path, self._walker, self._top, new):
            place, generator, adapter = found
            if _sort_of(trees.at(self._old, place)) == _sort_of(trees.at(new, place)):
                self.drawn[place] = adapter.save(generator)
                return True
        return False

    def _is_left_out(self, path: Path) -> bool:
        """Say whether nothing saves it, so that no check sets it. The walker judges those."""
        owners = self._taken.self_saving
        first = next((n for n in range(len(path)) if path[:n] in owners), None)
        if first is not None and (attribute := path[: first + 1]) not in self._kept:
            self._kept[attribute] = self._may_come_back(owners[path[:first]], path[first])
        return first is not None and not self._kept[attribute]

    def _can_mend_attribute(self, name: str) -> bool:
        old, new = (trees.tree_of(each, name) for each in (self._old, self._taken.fingerprint))
        return self._can_mend(self._top[name], old, new, (name,))

    def _can_mend(self, value: Any, old: Any, new: Any, path: Path) -> bool:
        if trees.encode(old) == trees.encode(new) or self._is_left_out(path):
            return True
        then, now = trees.node(old), trees.node(new)
        if not (then and now and then[:2] == now[:2]) or now.tag == trees.SET:
            is_member = isinstance(value, Enum) and type(old) is tuple and old[:2] == new[:2]
            return is_member or (is_plain(old) and is_plain(new))
        if now.tag == trees.ADAPTED:
            return not adapters.registered_for(value) and _sort_of(old) == _sort_of(new)
        if then.summary or now.summary or (now.tag == trees.OBJECT and not is_ours_to_set(value)):
            return False
        if now.tag != trees.OBJECT and (then.keys, len(then.names)) != (now.keys, len(now.names)):
            return _differ_in_plain_members(then, now)
        live, ours, theirs = _members(value, now, self._walker), then.by_name(), now.by_name()
        return all(
            self._can_mend(live.get(n), ours.get(n, ABSENT), theirs.get(n, ABSENT), (*path, n))
            for n in ours | theirs
        )


def set_generators(
    actor: Any, live_objects: LiveObjects, fingerprint: Fingerprint, drawn: dict[Path, Any]
) -> None:
    """Give the generators the states of `Mendable.drawn`. The check finds one that is gone."""
    walker, top = Walker(actor, live_objects), roots(actor, live_objects)
    for path, state in drawn.items():
        if found := _generator_on(path, walker, top, fingerprint):
            _, generator, adapter = found
            assert adapter.load_into is not None
            adapter.load_into(generator, state)


def _generator_on(
    path: Path, walker: Walker, top: dict[str, Any], fingerprint: Fingerprint
) -> tuple[Path, Any, adapters.Adapter] | None:
    """Find a generator on the way to `path`. Returns its own path too."""
    value, tree = top.get(path[0]), trees.tree_of(fingerprint, path[0])
    for n in range(1, len(path) + 1):
        if (node := trees.node(tree)) is None or node.summary or value is None:
            break
        if node.tag == trees.ADAPTED:
            adapter = None if adapters.registered_for(value) else adapters.for_generator(value)
            return (path[:n], value, adapter) if adapter else None
        if n < len(path):
            value, tree = _members(value, node, walker).get(path[n]), node.by_name().get(path[n])
    return None


def _sort_of(tree: Any) -> object:
    """Return what is equal for two generators of which one can take the other's state."""
    if (found := trees.node(tree)) is None or found.tag != trees.ADAPTED:
        return None
    state = trees.node(found.members[0])
    return found.type, state and state.by_name().get("bit_generator")


def _members(value: Any, node: Node, walker: Walker) -> dict[Any, Any]:
    if node.tag == trees.OBJECT:
        return walker.attributes(value)
    return dict(zip(node.names, chosen_members(value)[2], strict=False))


def _differ_in_plain_members(one: Node, other: Node) -> bool:
    """Say whether two containers have the same under each key, but for what is plain."""
    ours, theirs = (
        {trees.encode(key): (key, m) for key, m in zip(e.keys or e.names, e.members, strict=True)}
        for e in (one, other)
    )
    differing = (key for key in ours | theirs if ours.get(key) != theirs.get(key))
    return all(is_plain(part) for k in differing for e in (ours, theirs) for part in e.get(k, ()))


def _is_same(one: bytes | None, other: bytes | None) -> bool:
    """A tensor that has only moved to another device is the same."""
    return bool(one and other and Sample.decode(one).is_same(Sample.decode(other)))
