"""Defines a fingerprint's stored form, and compares two.

A fingerprint has a tree for each attribute, under the key `(name,)`, and a sample of each tensor,
under `(None, *path)`. A tree is a number, short text or None as itself, or a tuple that starts with
one of the tags below. Both are marshalled, so equal values have equal bytes in any process.
"""

import marshal
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

Path = tuple[Any, ...]
Fingerprint = dict[Path, bytes]
Changes = dict[Path, bytes | None]  # None for what has gone

OPAQUE, VALUE, ALIAS, TENSOR = "opaque", "value", "alias", "tensor"
SEQUENCE, MAPPING, SET, OBJECT, ADAPTED = "sequence", "mapping", "set", "object", "adapted"
_WITH_MEMBERS = {SEQUENCE, MAPPING, SET, OBJECT, ADAPTED}
GRAD = "grad"  # ends the path of a gradient
ABSENT = (OPAQUE, "absent")
_NAMED = 4


class Node(NamedTuple):
    tag: str
    type: str
    # Of a large container: its length, perhaps a hash, and how many of the members are its last.
    summary: tuple[int, int | None, int] | None
    keys: tuple[Any, ...] | None  # None if they count from 0
    members: tuple[Any, ...]

    @property
    def names(self) -> list[Any]:
        """Each member's part of a path."""
        return list(range(len(self.members))) if self.keys is None else names_of(self.keys)

    def by_name(self) -> dict[Any, Any]:
        return dict(zip(self.names, self.members, strict=True))


def names_of(keys: tuple[Any, ...]) -> list[Any]:
    return [f"#{n}" if type(key) is tuple else key for n, key in enumerate(keys)]


def node(tree: Any) -> Node | None:
    return Node(*tree) if type(tree) is tuple and tree[0] in _WITH_MEMBERS else None


def encode(tree: Any) -> bytes:
    return marshal.dumps(tree, 2)  # later versions depend on which equal objects are one


def tree_of(fingerprint: Fingerprint, name: Any) -> Any:
    return marshal.loads(fingerprint[name,]) if (name,) in fingerprint else ABSENT


def changes(new: Fingerprint, old: Fingerprint) -> Changes:
    if new == old:
        return {}
    changed: Changes = {key: data for key, data in new.items() if old.get(key) != data}
    return changed | dict.fromkeys(old.keys() - new.keys())


def apply(fingerprint: Fingerprint, changed: Mapping[Path, bytes | None]) -> None:
    for key, data in changed.items():
        if data is None:
            fingerprint.pop(key, None)
        else:
            fingerprint[key] = data


def plain_differences(now: Fingerprint, then: Fingerprint) -> Iterator[tuple[Path, Any, Any]]:
    """Yield the innermost paths at which the trees differ, each with the two subtrees."""
    for key in changes(now, then):
        if len(key) == 1:
            yield from _differences(tree_of(now, *key), tree_of(then, *key), key)


def differing(one: Fingerprint, other: Fingerprint) -> list[Path]:
    """Return the paths of the plain values and of the tensors that differ."""
    tensors = [key[1:] for key in changes(one, other) if len(key) > 1]
    return [path for path, *_ in plain_differences(one, other)] + tensors


def _differences(now: Any, then: Any, path: Path) -> Iterator[tuple[Path, Any, Any]]:
    if encode(now) == encode(then):
        return
    one, other = node(now), node(then)
    if one and other and one.tag == other.tag and (one.tag == OBJECT or one.keys == other.keys):
        ours, theirs = one.by_name(), other.by_name()
        if one.tag == OBJECT or (one.type, len(ours)) == (other.type, len(theirs)):
            pairs = ((n, ours.get(n, ABSENT), theirs.get(n, ABSENT)) for n in ours | theirs)
            found = [each for n, a, b in pairs for each in _differences(a, b, (*path, n))]
            if found:
                yield from found
                return
    yield path, now, then


def at(fingerprint: Fingerprint, path: Path) -> Any:
    tree = tree_of(fingerprint, path[0])
    for name in path[1:]:
        tree = found.by_name().get(name, ABSENT) if (found := node(tree)) else ABSENT
    return tree


def with_subtree(tree: Any, path: Path, new: Any) -> Any:
    """Return `tree` with `new` at `path` in it. It stays as it is if it has no such path."""
    if not path:
        return new
    if (found := node(tree)) is None:
        return tree
    members = found.by_name().items()
    replaced = (with_subtree(m, path[1:], new) if n == path[0] else m for n, m in members)
    return tuple(found._replace(members=tuple(replaced)))


def leaves(tree: Any) -> Iterator[Any]:
    if (found := node(tree)) is None:
        yield tree
    else:
        for member in found.members:
            yield from leaves(member)


def is_under(path: Path, prefixes: "set[Path]") -> bool:
    return bool(prefixes) and any(path[:n] in prefixes for n in range(len(path) + 1))


def named(paths: Iterable[Path]) -> str:
    names = list(dict.fromkeys(map(shown, paths)))
    return ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)


def shown(path: Path) -> str:
    return ".".join(
        str(each) for each in path if each not in ("_modules", "_parameters", "_buffers")
    )
