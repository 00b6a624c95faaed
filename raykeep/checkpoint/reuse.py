"""Finds arrays that an earlier checkpoint already holds, and links its shards instead."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from raykeep.checkpoint.errors import CheckpointError
from raykeep.checkpoint.manifest import SEGMENT, Chunk, checksum
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.staging import Buffer, Source, host_bytes
from raykeep.checkpoint.writer import Written, size_of
from raykeep.util.log import ignored

_Shards = dict[tuple[Checkpoint, str], Chunk]
# By dtype and shape, then by the first checksum, then by all the checksums.
_Index = dict[tuple[str, tuple[int, ...]], dict[str, dict[tuple[str, ...], _Shards]]]


def link_unchanged(
    folder: Path, sources: Mapping[str, Source], earlier: Iterable[Path], prefix: str, budget: int
) -> tuple[Written, set[str]]:
    """Hard-link into `folder` each earlier shard that is at least half made of `sources`.

    Arrays are matched by their checksums, whatever their names, and read back so that no damage is
    inherited. Returns what was linked, and the keys of all the sources that were found unchanged.
    """
    by_shard: dict[tuple[Checkpoint, str], dict[str, Chunk]] = defaultdict(dict)
    unchanged = set()
    stored = _index(earlier)
    with closing(Buffer(SEGMENT)) as buffer:
        for key, source in sources.items():
            for place, chunk in _equal(source, stored, buffer).items():
                by_shard[place][key] = chunk
                unchanged.add(key)

    linked = Written()
    for (checkpoint, file), found in sorted(by_shard.items(), key=lambda item: -len(item[1])):
        chunks = {key: chunk for key, chunk in found.items() if key not in linked.chunks}
        shard = checkpoint.manifest.shards[file]
        useful = sum({chunk.start: size_of(sources[key]) for key, chunk in chunks.items()}.values())
        if useful < SEGMENT or 2 * useful < shard.size:
            continue
        name = f"{prefix}-linked-{len(linked.shards):05d}.safetensors"
        try:
            checkpoint.verify(budget, file)
            os.link(checkpoint.folder / file, folder / name)
        except (OSError, CheckpointError) as error:  # it is damaged or gone, or cannot be linked
            ignored(error)
            continue
        linked.shards[name] = shard
        for key, chunk in chunks.items():
            linked.chunks[key] = replace(chunk, file=name, origin=(0,) * len(chunk.shape))
    return linked, unchanged


def _index(folders: Iterable[Path]) -> _Index:
    stored: _Index = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
    for folder in folders:
        try:
            checkpoint = Checkpoint(folder)
        except CheckpointError as error:
            ignored(error)
            continue
        for array in checkpoint.manifest.arrays.values():
            for chunk in array.chunks:
                if chunk.sums and not checkpoint.is_patched(chunk):
                    shards = stored[array.dtype, chunk.shape][chunk.sums[0]][chunk.sums]
                    shards[checkpoint, chunk.file] = chunk
    return stored


def _equal(source: Source, stored: _Index, buffer: Buffer) -> _Shards:
    """Return the shards that hold `source`. Reading stops at the first segment that differs."""
    if not (alike := stored.get((source.dtype, source.shape))):
        return {}
    sums = segment_sums(source, buffer)
    candidates = alike.get(next(sums), {})
    for index, found in enumerate(sums if candidates else (), 1):
        if not (candidates := {k: v for k, v in candidates.items() if k[index] == found}):
            break
    return next(iter(candidates.values()), {})


def segment_sums(source: Source, buffer: Buffer) -> Iterator[str]:
    """Yield the checksums that `source` would be saved with, each when it is asked for."""
    if (known := getattr(source, "sums", None)) is not None:
        yield from known
        return
    size = size_of(source)
    own = host_bytes(source)
    for start in range(0, size, SEGMENT):
        stop = min(start + SEGMENT, size)
        yield checksum(buffer.copy_of(source, start, stop) if own is None else own[start:stop])
