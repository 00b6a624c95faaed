"""Hashes a stream's item by its value, with the same result in any process.

A hash of its pickle would not do. That depends on which equal objects are one, on the order of a
set, and on the address of a tensor's storage.
"""

import marshal
import os
from typing import Any

import ray
import xxhash
from ray.actor import ActorHandle

from raykeep.calls.serialization import Packed, Packer
from raykeep.util.imported import imported
from raykeep.util.log import ignored

SIZE = 8
_ATOMS = {type(None), bool, int, float, str, bytes}


def item_hash(item: object, packed: Packed) -> bytes:
    """Hash an item. One that holds an `ObjectRef` cannot be compared, and equals no other."""
    if any(isinstance(each, ray.ObjectRef) for each in packed.outside):
        return os.urandom(SIZE)
    try:
        return _by_value(item)
    except Exception as error:  # it holds itself, say. Equal pickles are proof enough
        ignored(error)
        return os.urandom(SIZE) if packed.outside else xxhash.xxh3_64_digest(packed.data)


def _by_value(value: object) -> bytes:
    packer = _ValuePacker(buffers := list[memoryview]())
    packer.fast = True  # no memo
    digest = xxhash.xxh3_64(packer.pack(value).data)
    for each in buffers:
        digest.update(each)
    return digest.digest()


class _ValuePacker(Packer):
    def persistent_id(self, value: Any) -> Any:
        """Return what stands for a value whose own pickle differs between processes."""
        if (cls := type(value)) in _ATOMS or cls is tuple:
            return None
        if cls is list and set(map(type, value)) <= _ATOMS:  # spares a call for each token
            return "list", marshal.dumps(value, 2)
        if cls is dict and set(map(type, value)) <= {str}:
            return "dict", sorted(value.items())
        if isinstance(value, set | frozenset):
            return "set", sorted(map(_by_value, value))
        if isinstance(value, type):
            return "class", value.__module__, value.__qualname__
        if isinstance(value, ActorHandle):
            return "actor", value._actor_id.hex()
        if (torch := imported("torch")) and torch.is_storage(value):
            storage = getattr(value, "_untyped_storage", value)  # as `untyped` warns
            memory = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            return "storage", str(getattr(value, "dtype", "")), memory
        return None
