"""Hashes an actor's attributes, with the same result in any process that has the same values.

A hash of their pickle would not do: that depends on which equal objects are one, and on the order
of a set.
"""

import inspect
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy
import ray
import xxhash
from ray.actor import ActorHandle

from raykeep.calls.handle import GroupHandle, Handle
from raykeep.calls.serialization import VersionRef
from raykeep.checkpoint.flat_shards import flat_shards, has_flat_shards
from raykeep.checkpoint.sharded import is_dtensor, local_of
from raykeep.state import fsdp, libraries
from raykeep.state.attributes import ObjectKind, attributes_but, attributes_of, kind_of
from raykeep.util.imported import imported
from raykeep.util.log import ignored

LeftOut = Mapping[int, set[Any]]
_ATOMS = type(None), bool, int, float, complex, str, bytes
_DEEPEST, _ELEMENTS_AT_ONCE = 40, 1 << 22


def fingerprints_of(
    values: Mapping[Any, Any], left_out: LeftOut | None = None
) -> dict[str, str | None]:
    """Hash each value, and each tensor of a model apart. It runs no collective.

    A value that cannot be read has None. `left_out` has attributes to skip, by their owner's id.
    """
    found: dict[str, str | None] = {}
    for name, value in values.items():
        parts = _parts_of(value) if kind_of(value) is ObjectKind.MODULE else {"": value}
        for part, each in parts.items():
            found[f"{name}.{part}" if part else str(name)] = _fingerprint(each, left_out or {})
    return found


class _Unreadable:
    def __reduce_ex__(self, protocol: object) -> Any:
        raise TypeError


def _parts_of(module: Any) -> dict[str, Any]:
    if has_flat_shards(module):
        return {name: each.values for name, each in flat_shards(module).items()}
    # What FSDP has gathered is a copy that comes and goes, and may have no memory behind it.
    is_sharded = bool(fsdp.fsdp_modules(module.modules()))
    parts = {
        name: _Unreadable() if is_sharded and not is_dtensor(each) else each
        for name, each in module.named_parameters(remove_duplicate=False)
    }
    for prefix, each in module.named_modules():
        plain = {
            n: v for n, v in attributes_of(each).items() if n[0] != "_" and isinstance(v, _ATOMS)
        }
        # A buffer that is not persistent is a cache, as a rotary embedding's is.
        saved = each._buffers.keys() - each._non_persistent_buffers_set
        own = plain | {name: each._buffers[name] for name in sorted(saved)}
        parts |= {f"{prefix}.{name}".lstrip("."): value for name, value in own.items()}
    return parts


def _fingerprint(value: Any, left_out: LeftOut) -> str | None:
    try:
        return _hash(value, (), left_out).hex()
    except Exception as error:
        ignored(error)
        return None


def _hash(value: Any, inside: tuple[int, ...], left_out: LeftOut) -> bytes:
    """`inside` has the ids of the objects that hold it."""
    digest = xxhash.xxh3_64()
    if isinstance(value, _ATOMS):
        digest.update(value if isinstance(value, bytes) else ascii(value).encode())
    elif id(value) not in inside and len(inside) < _DEEPEST:
        inside = (*inside, id(value))
        for part in _contents(value, digest, inside, left_out):
            digest.update(_hash(part, inside, left_out))
    return digest.digest()


def _contents(value: Any, digest: Any, inside: tuple[int, ...], left_out: LeftOut) -> Any:
    torch = imported("torch")
    if isinstance(value, Mapping):
        return sorted(
            _hash(key, inside, left_out) + _hash(each, inside, left_out)
            for key, each in value.items()
        )
    if isinstance(value, set | frozenset):
        return sorted(_hash(each, inside, left_out) for each in value)
    if isinstance(value, list | tuple | deque):
        return value
    if isinstance(value, Handle | GroupHandle | VersionRef):
        return [repr(value)]
    if isinstance(value, ray.ObjectRef | ActorHandle) or fsdp.is_process_group(value):
        return []
    if inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value):
        return [getattr(value, "__name__", "")]
    if isinstance(value, numpy.ndarray) and not value.dtype.hasobject:
        digest.update(numpy.ascontiguousarray(value).reshape(-1).view(numpy.uint8).data)
        return [str(value.dtype), value.shape]
    if torch is not None and isinstance(value, torch.Tensor):
        from raykeep.checkpoint.tensors import await_transfers

        await_transfers(local := local_of(libraries.own_shard(value)))
        for piece in local.detach().reshape(-1).split(_ELEMENTS_AT_ONCE):
            digest.update(piece.cpu().contiguous().view(torch.uint8).numpy().data)
        return [str(value.dtype), tuple(value.shape), value.grad if value.is_leaf else None]
    if kind_of(value) is ObjectKind.MODULE:
        return [_parts_of(value)]
    if libraries.holds_flat_shards(type(value)):
        return [{n: each for n, each in attributes_of(value).items() if n[0] != "_"}]
    if kind_of(value) in (ObjectKind.ATTRIBUTES, ObjectKind.STATEFUL):
        return [{k: v for k, v in value.state_dict().items() if not str(k).startswith("_")}]
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced]
    if len(reduced) > 2 and reduced[2] is getattr(value, "__dict__", ...):
        return [attributes_but(value, left_out)]
    return [*reduced[:3], *(list(each or ()) for each in reduced[3:5])]
