"""Reads a checkpoint in parts, one for each rank, as one checkpoint.

Each part is an ordinary checkpoint, under a manifest that counts them. A rank that loads what it
saved opens only its own part and those that it borrowed from, so its cost does not grow with the
number of ranks.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from raykeep.checkpoint import dtypes
from raykeep.checkpoint.errors import Damaged
from raykeep.checkpoint.manifest import Array, Manifest, Shard, read_manifest


class Placed(NamedTuple):
    """Where a rank's shard lies in the whole array, and which of its holders writes it."""

    shape: tuple[int, ...]
    origin: tuple[int, ...]
    writer: int


def part_name(rank: int) -> str:
    return f"rank-{rank:05d}"


def joined(folder: Path, top: Manifest, rank: int | None, *, whole: bool) -> Manifest:
    """Merge the parts' manifests, with the layout and the unsharded arrays that `rank` had."""
    try:
        return _join(top, _parts(folder, top.layout["parts"], rank or 0, whole), whole)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise Damaged(f"the parts of {folder} do not fit together: {error!r}") from error


def _parts(folder: Path, count: int, first: int, whole: bool) -> Iterator[tuple[int, Manifest]]:
    own = read_manifest(folder / part_name(first))
    yield first, own
    for rank in range(count) if whole else sorted(own.layout["borrows"]):
        if rank != first:
            yield rank, read_manifest(folder / part_name(rank))


def _join(top: Manifest, parts: Iterator[tuple[int, Manifest]], whole: bool) -> Manifest:
    shards: dict[str, Shard] = {}
    arrays: dict[str, Array] = {}
    layout = None
    for rank, part in parts:
        layout = layout or part.layout
        shards |= {f"{part_name(rank)}/{name}": shard for name, shard in part.shards.items()}
        for key, array in part.arrays.items():
            (chunk,) = array.chunks
            chunk = replace(chunk, file=f"{part_name(rank)}/{chunk.file}")
            if key in part.layout["placed"]:
                shape, origin = (tuple(map(int, each)) for each in part.layout["placed"][key])
                earlier = arrays[key].chunks if key in arrays else ()
                arrays[key] = Array(array.dtype, shape, (*earlier, replace(chunk, origin=origin)))
            else:
                name = f"{key}@{rank}" if key in arrays else key
                arrays[name] = replace(array, chunks=(chunk,))
    for key, array in arrays.items() if whole else ():
        held = sum(dtypes.nbytes(array.dtype, chunk.shape) for chunk in array.chunks)
        if held != dtypes.nbytes(array.dtype, array.shape):
            raise ValueError(f"the ranks' shards of {key} do not fill it")
    return Manifest(shards, arrays, top.synced, (layout or {}) | top.layout)
