"""Opens a checkpoint and streams its arrays into their targets, checking every byte first."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from raykeep.checkpoint import dtypes, patches
from raykeep.checkpoint.errors import CheckpointError, Damaged, Unreadable
from raykeep.checkpoint.io_pool import share_out
from raykeep.checkpoint.manifest import SEGMENT, Chunk, checksum, read_manifest
from raykeep.checkpoint.parts import joined
from raykeep.checkpoint.shard_file import read_range
from raykeep.checkpoint.staging import PAGE, Blob, Buffer, Staging, Target, buffer_size
from raykeep.util import disk

if TYPE_CHECKING:
    from raykeep.checkpoint.tensors import TensorSource

_THREADS = 4


@dataclass(frozen=True)
class ReadRequest:
    """Bytes `start:stop` of one chunk of `key`. With no target they are only checked."""

    key: str
    chunk: Chunk
    start: int
    stop: int
    target: Target | None
    present: "TensorSource | None" = None  # what the target holds; it may lack only the last patch


_Piece = tuple[ReadRequest, int, int]  # with the start and stop of some of its segments


@disk.retried
def _size_and_header(path: Path, header_size: int) -> tuple[int, bytes]:
    with path.open("rb", buffering=0) as file:
        size = file.seek(0, 2)
        file.seek(0)
        return size, file.read(min(size, header_size))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise Damaged(f"{error.filename or path} is missing") from None
    except OSError as error:
        raise Unreadable(f"cannot read {error.filename or path}: {error.strerror}") from error


class Checkpoint:
    """A checkpoint whose manifest is sound and whose shards all have their recorded sizes."""

    def __init__(self, folder: Path, rank: int | None = None, *, whole: bool = True) -> None:
        """Open a checkpoint. One in parts is seen as `rank` saved it: `whole`, or its shards."""
        self.folder = folder
        self.manifest = read_manifest(folder)
        if "parts" in self.manifest.layout:
            self.manifest = joined(folder, self.manifest, rank, whole=whole)
        self._tables: dict[str, list[tuple[Path, bytes]]] = {}  # of the patches, by part
        for name, shard in self.manifest.shards.items():
            with _reading(path := folder / name):
                size, header = _size_and_header(path, shard.header_size)
            if size != shard.size:
                raise Damaged(f"{path} has {size} bytes, but {shard.size} were saved")
            if checksum(header) != shard.header_sum:
                raise Damaged(f"{path} is damaged: the checksum of its header does not match")

    @contextmanager
    def interpreting(self) -> Iterator[None]:
        """Report an error in following the manifest's free-form layout as damage."""
        try:
            yield
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise CheckpointError(f"cannot make sense of {self.folder}: {error!r}") from error

    def request(self, key: str, chunk: Chunk, target: Target | None) -> ReadRequest:
        """A request for all of one chunk."""
        size = dtypes.nbytes(self.manifest.arrays[key].dtype, chunk.shape)
        return ReadRequest(key, chunk, 0, size, target)

    def path_of(self, file: str) -> Path:
        return self.folder / file

    def is_patched(self, chunk: Chunk) -> bool:
        return bool(self.manifest.shards[chunk.file].patches)

    def whole(self, key: str, target: Target) -> ReadRequest:
        """A request for an array that was saved in one chunk."""
        (chunk,) = self.manifest.arrays[key].chunks
        return self.request(key, chunk, target)

    def read_bytes(self, key: str, budget: int) -> bytearray:
        array = self.manifest.arrays[key]
        data = bytearray(dtypes.nbytes(array.dtype, array.shape))
        self.read([self.whole(key, Blob(data))], budget)
        return data

    def verify(self, budget: int, file: str | None = None) -> None:
        """Read and check every array, or those in one shard."""
        chunks = ((key, each) for key, a in self.manifest.arrays.items() for each in a.chunks)
        self.read((self.request(k, c, None) for k, c in chunks if file in (None, c.file)), budget)

    @contextmanager
    def chains(self) -> Iterator[Callable[[Chunk], patches.Chain]]:
        """Yield a way for one thread to get a chunk's patches. It keeps one part's files open."""
        chain = patches.Chain(())

        def chain_of(chunk: Chunk) -> patches.Chain:
            nonlocal chain
            if (part := chunk.file.rpartition("/")[0]) not in self._tables:
                folder, listed = self.folder / part, self.manifest.shards[chunk.file].patches
                tables = [(folder / each.file, patches.read_table(folder, each)) for each in listed]
                self._tables.setdefault(part, tables)
            if chain.tables is not self._tables[part]:
                chain.close()
                chain = patches.Chain(self._tables[part])
            return chain

        try:
            with _reading(self.folder):
                yield chain_of
        finally:
            chain.close()

    def read(self, requests: Iterable[ReadRequest], budget: int) -> None:
        # From the page cache nothing waits for a disk, and more threads than cores only contend.
        threads_of_use = _THREADS if self.manifest.synced else len(os.sched_getaffinity(0))
        count = min(_THREADS, threads_of_use, budget // SEGMENT)
        size = buffer_size(budget, count) // SEGMENT * SEGMENT
        ordered = sorted(requests, key=lambda each: (each.chunk.file, each.chunk.start))
        if not ordered:
            return
        pieces = (piece for request in ordered for piece in self._pieces(request, size))

        def work(own: Iterator[_Piece]) -> None:
            buffer = staging.take()
            with self.chains() as chain_of:
                for request, start, stop in own:
                    chain = chain_of(request.chunk)
                    if not self._patch_in_place(request, start, stop, buffer, chain):
                        self._read_piece(request, start, stop, buffer, chain)

        with closing(Staging(count, size + 2 * PAGE)) as staging:
            share_out(pieces, work, count, "raykeep-read")

    def _pieces(self, request: ReadRequest, size: int) -> Iterator[_Piece]:
        """Yield the whole segments that cover a request, in runs of at most `size` bytes."""
        total = dtypes.nbytes(self.manifest.arrays[request.key].dtype, request.chunk.shape)
        end = min(-(-request.stop // SEGMENT) * SEGMENT, total)
        for start in range(request.start - request.start % SEGMENT, end, size):
            yield request, start, min(start + size, end)

    def _patch_in_place(
        self, request: ReadRequest, start: int, stop: int, buffer: Buffer, chain: patches.Chain
    ) -> bool:
        """Try the last patch on what the target holds. The checksums say whether that sufficed."""
        if request.present is None or request.target is None or not chain.tables:
            return False
        for first in range(start, stop, SEGMENT):
            last = min(first + SEGMENT, stop)
            own = request.present.host_bytes()
            data = buffer.copy_of(request.present, first, last) if own is None else own[first:last]
            if not self._is_right(request, first, data, chain, True):
                return False
            if own is None:
                request.target.copy_in(first, last, buffer, 0)
        return True

    def _is_right(
        self,
        request: ReadRequest,
        first: int,
        data: memoryview,
        chain: patches.Chain,
        last_only: bool,
    ) -> bool:
        """Patch the segment that begins at byte `first`, and compare its checksum."""
        chunk, number = request.chunk, first // SEGMENT
        if chain.tables:
            words = patches.words_of(data, self.manifest.arrays[request.key].dtype)
            chain.apply(chunk.first_segment + number, words, last_only=last_only)
        return checksum(data) == chunk.sums[number]

    def _read_piece(
        self, request: ReadRequest, start: int, stop: int, buffer: Buffer, chain: patches.Chain
    ) -> None:
        chunk = request.chunk
        path, is_direct = self.folder / chunk.file, self.manifest.synced
        try:
            span = chunk.start + start, chunk.start + stop
            at = read_range(self.path_of(chunk.file), *span, buffer, direct=is_direct)
        except OSError as error:
            kind = Damaged if isinstance(error, FileNotFoundError) else Unreadable
            raise kind(f"cannot read {request.key} from {path}: {error.strerror}") from error
        for first in range(start, stop, SEGMENT):
            last = min(first + SEGMENT, stop)
            here = at + first - start
            if not self._is_right(request, first, buffer.view[here:][: last - first], chain, False):
                raise Damaged(
                    f"{path} is damaged: the checksum of {request.key} does not match "
                    f"in bytes {chunk.start + first} to {chunk.start + last}"
                )
        if request.target is not None:
            request.target.copy_in(start, stop, buffer, at)
