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
from raykeep.checkpoint.staging import Buffer, Source
from raykeep.checkpoint.writer import Written, size_of
from raykeep.log import ignored

_Place = tuple[Checkpoint, Chunk]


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
            for checkpoint, chunk in _equal(source, stored[source.dtype, source.shape], buffer):
                by_shard[checkpoint, chunk.file][key] = chunk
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


def _index(folders: Iterable[Path]) -> dict[tuple[str, tuple[int, ...]], list[_Place]]:
    stored: dict[tuple[str, tuple[int, ...]], list[_Place]] = defaultdict(list)
    for folder in folders:
        try:
            checkpoint = Checkpoint(folder)
        except CheckpointError as error:
            ignored(error)
            continue
        for array in checkpoint.manifest.arrays.values():
            for chunk in array.chunks:
                stored[array.dtype, chunk.shape].append((checkpoint, chunk))
    return stored


def _equal(source: Source, places: list[_Place], buffer: Buffer) -> list[_Place]:
    """Return the places that hold `source`. Reading stops at the first segment that differs."""
    for index, found in enumerate(segment_sums(source, buffer) if places else ()):
        if not (places := [place for place in places if place[1].sums[index] == found]):
            break
    return places


def segment_sums(source: Source, buffer: Buffer) -> Iterator[str]:
    """Yield the checksums that `source` would be saved with, each when it is asked for."""
    size = size_of(source)
    for start in range(0, size, SEGMENT):
        stop = min(start + SEGMENT, size)
        source.copy_out(start, stop, buffer, 0)
        buffer.settle()
        yield checksum(buffer.view[: stop - start])
