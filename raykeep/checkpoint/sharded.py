"""Locates a rank's shard in its DTensor, and fills it from any stored chunks."""

import functools
from collections.abc import Iterator
from typing import Any

from raykeep.checkpoint.boxes import Box
from raykeep.checkpoint.errors import CheckpointError
from raykeep.checkpoint.parts import Placed
from raykeep.checkpoint.reader import Checkpoint, ReadRequest
from raykeep.util.imported import imported


def is_dtensor(value: object) -> bool:
    """Check with no import, since a process that lacks the class has no instance of it."""
    module = imported("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_sharded(value: Any) -> bool:
    """Say whether this is a DTensor whose local part is a box of it, with no pending reduction."""
    if not is_dtensor(value) or any(each.is_partial() for each in value.placements):
        return False
    from raykeep.checkpoint.tensors import why_not_stageable

    return value.device_mesh.get_coordinate() is not None and not why_not_stageable(local_of(value))


def local_of(tensor: Any) -> Any:
    """Return a DTensor's local shard, or any other tensor itself."""
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()


def shard_identity(tensor: Any) -> object:
    """Return a key that is equal for tied DTensors. An empty shard has no address to use."""
    local = local_of(tensor)
    place = local.storage_offset(), local.stride(), local.dtype, tensor.shape
    return local.untyped_storage()._cdata, *place


def placed_of(tensor: Any) -> Placed:
    mesh, placements = tensor.device_mesh, tensor.placements
    first = (
        0 if each.is_replicate() else at
        for each, at in zip(placements, mesh.get_coordinate(), strict=True)
    )
    return Placed(tuple(tensor.shape), _origin(tensor), int(mesh.mesh[tuple(first)]))


def _origin(tensor: Any) -> tuple[int, ...]:
    if not is_dtensor(tensor):
        return (0,) * int(tensor.dim())
    return _offsets(tensor.shape, tensor.device_mesh, tensor.placements)


@functools.lru_cache(maxsize=1024)
def _offsets(shape: Any, mesh: Any, placements: Any) -> tuple[int, ...]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return tuple(compute_local_shape_and_global_offset(shape, mesh, placements)[1])


def requests_for(checkpoint: Checkpoint, key: str, tensor: Any) -> Iterator[ReadRequest]:
    """Return the reads that fill a tensor, or this rank's shard of one, from the array `key`."""
    from raykeep.checkpoint.tensors import TensorSource, TensorTarget

    array, local = checkpoint.manifest.arrays[key], local_of(tensor)
    wanted = Box(_origin(tensor), tuple(local.shape))
    missing = wanted.numel
    for chunk in array.chunks:
        if (common := wanted.overlap(Box(chunk.origin, chunk.shape))) is not None:
            origin = tuple(a - b for a, b in zip(common.origin, chunk.origin, strict=True))
            part = local[common.index_within(wanted.origin)]
            target = TensorTarget(part, array.dtype, chunk.shape, origin)
            missing -= common.numel
            is_patched = common.shape == chunk.shape and checkpoint.is_patched(chunk)
            present = TensorSource(part, array.dtype) if is_patched else None
            yield ReadRequest(key, chunk, *target.span(), target, present)
    if missing:
        raise CheckpointError(f"{checkpoint.folder} holds {key} sharded in another way")
