"""Chooses the members that stand for a container in a fingerprint, and hashes a plain one."""

import pickle
from itertools import islice
from types import SimpleNamespace
from typing import Any

import xxhash

from raykeep.state import trees
from raykeep.state.attributes import ATOMS
from raykeep.util.log import ignoring

# A larger container is sampled. Only its last members are then mended, and a run of equal ones
# before them must show that the difference ends there.
SMALL, SMALL_OF_ATOMS, LONGEST_HASHED = 128, 1024, 50_000
_SPACED, _GUARD, _TAIL = 32, 64, 32


def chosen_members(value: Any) -> tuple[Any, list[Any] | None, list[Any]]:
    """Return a container's summary, and the keys and members that stand for it."""
    is_mapping, size = isinstance(value, dict), len(value)
    members = dict.values(value) if is_mapping else value
    is_atoms = SMALL < size <= LONGEST_HASHED and set(map(type, members)) <= ATOMS
    if size <= (SMALL_OF_ATOMS if is_atoms else SMALL):
        return (
            None,
            list(value) if is_mapping else None,
            list(value.values() if is_mapping else value),
        )
    tail = SMALL_OF_ATOMS // 2 if is_atoms else _TAIL
    step, last = (size - tail - _GUARD) // _SPACED + 1, tail + _GUARD

    def choose(items: Any) -> list[Any]:
        if isinstance(items, list | tuple):
            return [*items[: size - last : step], *items[size - last :]]
        return [*islice(items, 0, size - last, step), *list(islice(reversed(items), last))[::-1]]

    keys, whole = choose(value.keys()) if is_mapping else None, None
    if is_atoms:
        plain_keys = list(value) if is_mapping and set(map(type, value)) <= ATOMS else None
        everything = list(value.values() if is_mapping else value)
        whole = xxhash.xxh3_64_intdigest(trees.encode((plain_keys, everything)))
    return (size, whole, tail), keys, choose(value.values() if is_mapping else value)


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        raise TypeError("not plain")


def hash_if_plain(value: Any) -> str | None:
    """Hash nested lists, tuples and dicts of numbers and text, without a walk in Python.

    None if it holds anything else. In protocol 3 that includes a set, whose order is not fixed.
    """
    hashed = xxhash.xxh3_64()
    pickler = _PlainPickler(SimpleNamespace(write=hashed.update), protocol=3)
    pickler.fast = True  # no memo, which would depend on which equal objects are one
    with ignoring(TypeError, ValueError, RecursionError):
        pickler.dump(value)
        return hashed.hexdigest()
    return None
