"""Writes a checkpoint as a patch to an earlier one, and lists what such a patch changed.

The new folder has hard links to the earlier one's shards and patches, so it is whole by itself and
any other may be deleted. The earlier values are read back a buffer at a time, and never held.
"""

import bisect
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy
import torch

from raykeep.checkpoint import dtypes, patches
from raykeep.checkpoint.manifest import SEGMENT, Chunk, Manifest, checksum
from raykeep.checkpoint.reader import Checkpoint, ReadRequest
from raykeep.checkpoint.staging import Buffer, Source, Staging
from raykeep.checkpoint.tensors import dtype_named
from raykeep.checkpoint.writer import Written, size_of
from raykeep.util import disk

LONGEST_CHAIN = 64
_LARGEST_SHARE = 0.5  # of the arrays' own bytes, for all of a chain's patches
_SAMPLES = 8  # segments, by which a patch is judged to be worth writing
_BUFFERS = 4
_Add = Callable[[int, patches.Words, patches.Words], None]  # a segment, its old words and its new


def content_checksum(manifest: Manifest) -> str:
    """Hash the names, places and checksums of all the chunks, however they are stored."""
    arrays = sorted(manifest.arrays.items())
    listed = [(k, a.dtype, c.origin, c.shape, c.sums) for k, a in arrays for c in a.chunks]
    return checksum(repr(listed).encode())


def may_grow(manifest: Manifest) -> bool:
    """Say whether a chain may take another patch. The bounds keep a new reader's way short."""
    chains = {shard.patches for shard in manifest.shards.values()}
    size = sum(patch.size for chain in chains for patch in chain)
    whole = sum(dtypes.nbytes(each.dtype, each.shape) for each in manifest.arrays.values())
    return max(map(len, chains), default=0) < LONGEST_CHAIN and size < _LARGEST_SHARE * whole


def write_delta(
    folder: Path,
    name: str,
    sources: Mapping[str, Source],
    base: Checkpoint,
    budget: int,
    *,
    durable: bool,
) -> Written | None:
    """Write the patch `name` from `base` to `sources`. None if that would save little."""
    kinds = {key: (each.dtype, each.shape) for key, each in base.manifest.arrays.items()}
    if kinds != {key: (each.dtype, each.shape) for key, each in sources.items()}:
        return None
    chunks, sums = {}, list[str]()
    stored = ((key, array.chunks[0]) for key, array in base.manifest.arrays.items())
    for key, chunk in sorted(stored, key=lambda item: (item[1].file, item[1].start, item[0])):
        chunks[key] = replace(chunk, first_segment=len(sums))
        sums += chunk.sums
    # A third for the earlier values, one for the new, and one for comparing them.
    share = max(budget // 3, SEGMENT)
    with closing(Staging(min(_BUFFERS, share // SEGMENT), SEGMENT)) as staging:

        def requests(add: _Add, into: list[str]) -> list[ReadRequest]:
            return [
                base.request(key, chunk, _Comparison(sources[key], chunk, staging, add, into))
                for key, chunk in chunks.items()
            ]

        sizes: list[int] = []
        measuring = requests(lambda _, *words: sizes.append(patches.least_size(*words)), list(sums))
        sample = _sample(measuring)
        base.read(sample, share)
        if not sample or sum(sizes) > _LARGEST_SHARE * sum(r.stop - r.start for r in sample):
            return None
        (chain,) = {shard.patches for shard in base.manifest.shards.values()}
        for file in (*base.manifest.shards, *(each.file for each in chain)):
            os.link(base.folder / file, folder / file)
        with (folder / name).open("wb") as output:
            writer = patches.PatchWriter(output, len(sums))
            writing = requests(lambda n, *words: writer.add(n, patches.encode(*words)), sums)
            base.read(writing, share)
            chain = (*chain, writer.finish(name))
    for path in folder.iterdir() if durable else ():
        disk.sync(path)
    return Written(
        {file: replace(shard, patches=chain) for file, shard in base.manifest.shards.items()},
        {
            key: replace(c, sums=tuple(sums[c.first_segment : c.first_segment + len(c.sums)]))
            for key, c in chunks.items()
        },
    )


def _sample(requests: list[ReadRequest]) -> list[ReadRequest]:
    """Return requests for a few segments that are spread evenly over all the bytes."""
    ends, found = list(itertools.accumulate(each.stop for each in requests)), {}
    for n in range(_SAMPLES if any(ends) else 0):
        at = ends[-1] * (2 * n + 1) // (2 * _SAMPLES)
        request = requests[index := bisect.bisect(ends, at)]
        start = (at - ends[index] + request.stop) // SEGMENT * SEGMENT
        found[index, start] = replace(request, start=start, stop=min(start + SEGMENT, request.stop))
    return list(found.values())


@dataclass
class _Comparison:
    """A target for the earlier values. It notes the new checksums, and adds what differs."""

    source: Source
    chunk: Chunk
    staging: Staging
    add: _Add
    sums: list[str]

    def copy_in(self, start: int, stop: int, buffer: Buffer, at: int) -> None:
        own, dtype = self.staging.take(), self.source.dtype
        try:
            for first in range(start, stop, SEGMENT):
                size = min(SEGMENT, size_of(self.source) - first)
                old = buffer.view[at + first - start :][:size]
                new = own.copy_of(self.source, first, first + size)
                segment = self.chunk.first_segment + first // SEGMENT
                self.sums[segment] = checksum(new)
                if self.sums[segment] != self.chunk.sums[first // SEGMENT]:
                    self.add(segment, patches.words_of(old, dtype), patches.words_of(new, dtype))
        finally:
            self.staging.give_back(own)


def is_delta(manifest: Manifest) -> bool:
    """Say whether `last_changes` covers every array."""
    has_words = all(dtypes.itemsize(each.dtype) <= 8 for each in manifest.arrays.values())
    return has_words and all(shard.patches for shard in manifest.shards.values())


def last_changes(checkpoint: Checkpoint) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Yield each array that the last patch touches, with flat positions and their new values."""
    with checkpoint.chains() as chain_of:
        for key, array in checkpoint.manifest.arrays.items():
            word = numpy.dtype(f"<u{dtypes.itemsize(array.dtype)}")
            found, per_segment = [], SEGMENT // word.itemsize
            for chunk in array.chunks:
                for n, first in enumerate(range(0, count := math.prod(chunk.shape), per_segment)):
                    segment, length = chunk.first_segment + n, min(per_segment, count - first)
                    for at, values in chain_of(chunk).changes(segment, length, word, True):
                        found.append((_in_array(at + first, chunk, array.shape), values))
            if found:
                positions, values = (numpy.concatenate(each) for each in zip(*found, strict=True))
                as_bytes = torch.from_numpy(values.view(numpy.uint8))
                yield key, torch.from_numpy(positions), as_bytes.view(dtype_named(array.dtype))


def _in_array(positions: patches.Words, chunk: Chunk, shape: tuple[int, ...]) -> patches.Words:
    if chunk.shape[1:] == shape[1:]:
        return positions + sum(chunk.origin[:1]) * math.prod(shape[1:])
    index = zip(numpy.unravel_index(positions, chunk.shape), chunk.origin, strict=True)
    return numpy.asarray(numpy.ravel_multi_index([each + by for each, by in index], shape))
