"""Streams arrays into safetensors shards: copy to a buffer, checksum, write, all overlapping."""

import json
import struct
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from raykeep.checkpoint import dtypes
from raykeep.checkpoint.io_pool import IOPool
from raykeep.checkpoint.manifest import SEGMENT, Chunk, Shard, checksum
from raykeep.checkpoint.shard_file import OutputFile, round_up, takes_direct_io
from raykeep.checkpoint.staging import MIB, Blob, Buffer, Source, Staging, buffer_size, host_bytes
from raykeep.util import disk

SHARD_SIZE = 1024 * MIB
_BUFFERS = 4
_OF_TORCH = {"format": "pt"}


@dataclass
class Written:
    """Shards, and where in them each source went. Each chunk's origin is zero."""

    shards: dict[str, Shard] = field(default_factory=dict)
    chunks: dict[str, Chunk] = field(default_factory=dict)

    def update(self, other: "Written") -> None:
        self.shards.update(other.shards)
        self.chunks.update(other.chunks)


def size_of(source: Source) -> int:
    return dtypes.nbytes(source.dtype, source.shape)


def split_into_shards(sources: Mapping[str, Source], limit: int) -> Iterator[dict[str, Source]]:
    """Group sources into shards of at most `limit` bytes. A larger one gets its own."""
    shard: dict[str, Source] = {}
    size = 0
    for key, source in sources.items():
        if shard and size + size_of(source) > limit:
            yield shard
            shard, size = {}, 0
        shard[key] = source
        size += size_of(source)
    if shard:
        yield shard


def write_shards(
    folder: Path,
    shards: Mapping[str, Mapping[str, Source]],
    budget: int,
    *,
    durable: bool = True,
    metadata: Mapping[str, str] | None = _OF_TORCH,
) -> Written:
    """Write each named shard. Without `durable` the bytes are left to the page cache."""
    direct = durable and takes_direct_io(folder)
    # Without O_DIRECT a buffer's bytes stand in the page cache too, until they are synced.
    count = _BUFFERS if direct else 2 * _BUFFERS
    every = [source for sources in shards.values() for source in sources.values()]
    for_a_device = any(getattr(each, "is_on_a_device", False) for each in every)
    size = buffer_size(budget, count, for_a_device=for_a_device)
    # Pinning touches all of a buffer, and one that took everything would overlap with nothing.
    size = min(size, max(round_up(sum(map(size_of, every)) // (4 * _BUFFERS)), 4 * MIB))
    written = Written()
    with ExitStack() as stack:
        staging = stack.enter_context(closing(Staging(_BUFFERS, size)))
        files = stack.enter_context(ExitStack())
        threads = stack.enter_context(closing(IOPool(_BUFFERS - 1, "raykeep-write")))
        pipeline = _Pipeline(staging, threads)
        for name, sources in shards.items():
            ordered = in_file_order(sources)
            header = header_of(ordered, metadata)
            total = len(header) + sum(map(size_of, ordered.values()))
            file = OutputFile(folder / name, total, direct=direct, durable=durable)
            files.callback(file.close)
            # The page cache takes bytes from any address, so a buffer would only add a copy.
            own = [] if durable else [host_bytes(each) for each in ordered.values()]
            if own and len(parts := [each for each in own if each is not None]) == len(own):
                sums = _write_in_place(file, [memoryview(header), *parts], threads)[1:]
            else:
                sums = pipeline.stream(file, [Blob(header), *ordered.values()])[1:]
            written.shards[name] = Shard(total, len(header), checksum(header))
            start = len(header)
            for (key, source), digests in zip(ordered.items(), sums, strict=True):
                origin = (0,) * len(source.shape)
                written.chunks[key] = Chunk(origin, source.shape, name, start, digests)
                start += size_of(source)
        pipeline.drain()
    # Only now: a flush between shards would hold up the writes behind it.
    for name in shards if durable else ():
        disk.sync(folder / name)
    return written


def _write_in_place(
    file: OutputFile, parts: list[memoryview], threads: IOPool
) -> list[tuple[str, ...]]:
    """Write host memory as it lies, while this thread hashes it. Returns each part's checksums."""
    writing = threads.submit(file.write_whole, parts)
    sums = [
        tuple(checksum(part[at : at + SEGMENT]) for at in range(0, len(part), SEGMENT))
        for part in parts
    ]
    writing.result()
    return sums


def in_file_order(sources: Mapping[str, Source]) -> dict[str, Source]:
    """Put wide elements first, so that every array is aligned without gaps."""
    return dict(sorted(sources.items(), key=lambda item: -dtypes.itemsize(item[1].dtype)))


def header_of(sources: Mapping[str, Source], metadata: Mapping[str, str] | None) -> bytes:
    entries: dict[str, object] = {} if metadata is None else {"__metadata__": dict(metadata)}
    start = 0
    for key, source in sources.items():
        dtype, shape = dtypes.in_header(source.dtype, source.shape)
        stop = start + size_of(source)
        name = key + "~" if key == "__metadata__" else key
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(entries, separators=(",", ":")).encode()
    text = text.ljust(round_up(8 + len(text)) - 8)
    return struct.pack("<Q", len(text)) + text


class _Sums:
    """The checksums of one array's segments, from its bytes in order."""

    def __init__(self) -> None:
        self._done: list[str] = []
        self._hash = xxhash.xxh3_64()
        self._filled = 0

    def add(self, data: memoryview) -> None:
        while data:
            part, data = data[: SEGMENT - self._filled], data[SEGMENT - self._filled :]
            self._hash.update(part)
            self._filled = (self._filled + len(part)) % SEGMENT
            if not self._filled:
                self._done.append(self._hash.hexdigest())
                self._hash.reset()

    def result(self) -> tuple[str, ...]:
        return (*self._done, self._hash.hexdigest()) if self._filled else tuple(self._done)


@dataclass
class _Load:
    """A buffer on its way to `offset` in a file, and whose bytes lie in it."""

    buffer: Buffer
    offset: int
    length: int = 0
    parts: list[tuple[_Sums, int, int]] = field(default_factory=list)


class _Pipeline:
    def __init__(self, staging: Staging, threads: IOPool) -> None:
        self._staging = staging
        self._threads = threads
        self._pending: deque[Future[None]] = deque()

    def stream(self, file: OutputFile, sources: list[Source]) -> list[tuple[str, ...]]:
        """Send the sources to `file`, back to back. Returns the checksums of each."""
        sums = [_Sums() for _ in sources]
        previous = None
        for load in self._fill(sources, sums):
            # One load behind, so that a device fills a buffer while the last one is hashed.
            if previous is not None:
                self._send(file, previous)
            previous = load
        assert previous is not None
        self._send(file, previous)
        self._pending.append(self._threads.submit(_finish, file, list(self._pending)))
        return [each.result() for each in sums]

    def drain(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def _fill(self, sources: list[Source], sums: list[_Sums]) -> Iterator[_Load]:
        load = _Load(self._staging.take(), 0)
        for source, its_sums in zip(sources, sums, strict=True):
            start, size = 0, size_of(source)
            while start < size:
                if load.length == load.buffer.size:
                    yield load
                    load = _Load(self._staging.take(), load.offset + load.length)
                count = min(size - start, load.buffer.size - load.length)
                source.copy_out(start, start + count, load.buffer, load.length)
                load.parts.append((its_sums, load.length, load.length + count))
                load.length += count
                start += count
        yield load

    def _send(self, file: OutputFile, load: _Load) -> None:
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()
        load.buffer.settle()
        for sums, start, stop in load.parts:
            sums.add(load.buffer.view[start:stop])
        self._pending.append(self._threads.submit(self._write, file, load))

    def _write(self, file: OutputFile, load: _Load) -> None:
        try:
            file.write(load.buffer, load.length, load.offset)
        finally:
            self._staging.give_back(load.buffer)


def _finish(file: OutputFile, writes: list[Future[None]]) -> None:
    for write in writes:
        write.result()
    file.finish()
