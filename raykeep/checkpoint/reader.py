"""Opens a checkpoint and streams its arrays into their targets, checking every byte first."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from raykeep import disk
from raykeep.checkpoint import dtypes
from raykeep.checkpoint.errors import CheckpointError, Damaged, Unreadable
from raykeep.checkpoint.io_pool import IOPool
from raykeep.checkpoint.manifest import SEGMENT, Chunk, checksum, read_manifest
from raykeep.checkpoint.parts import joined
from raykeep.checkpoint.shard_file import read_range
from raykeep.checkpoint.staging import MIB, PAGE, Blob, Buffer, Staging, Target

_THREADS = 4
_LARGEST_READ = 4 * MIB


@dataclass(frozen=True)
class ReadRequest:
    """Bytes `start:stop` of one chunk of `key`. With no target they are only checked."""

    key: str
    chunk: Chunk
    start: int
    stop: int
    target: Target | None


@disk.retried
def _size_and_header(path: Path, header_size: int) -> tuple[int, bytes]:
    with path.open("rb", buffering=0) as file:
        size = file.seek(0, 2)
        file.seek(0)
        return size, file.read(min(size, header_size))


class Checkpoint:
    """A checkpoint whose manifest is sound and whose shards all have their recorded sizes."""

    def __init__(self, folder: Path, rank: int | None = None, *, whole: bool = True) -> None:
        """Open a checkpoint. One in parts is seen as `rank` saved it: `whole`, or its shards."""
        self.folder = folder
        self.manifest = read_manifest(folder)
        if "parts" in self.manifest.layout:
            self.manifest = joined(folder, self.manifest, rank, whole=whole)
        for name, shard in self.manifest.shards.items():
            path = folder / name
            try:
                size, header = _size_and_header(path, shard.header_size)
            except FileNotFoundError:
                raise Damaged(f"{path} is missing") from None
            except OSError as error:
                raise Unreadable(f"cannot read {path}: {error.strerror}") from error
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

    def read(self, requests: Iterable[ReadRequest], budget: int) -> None:
        count = min(_THREADS, budget // SEGMENT)
        size = min(budget // count // SEGMENT * SEGMENT, _LARGEST_READ)
        ordered = sorted(requests, key=lambda each: (each.chunk.file, each.chunk.start))
        if not ordered:
            return
        pieces = (piece for request in ordered for piece in self._pieces(request, size))
        lock = threading.Lock()
        failed = threading.Event()

        def work(buffer: Buffer) -> None:
            try:
                while not failed.is_set():
                    with lock:
                        piece = next(pieces, None)
                    if piece is None:
                        return
                    self._read_piece(*piece, buffer)
            except BaseException:
                failed.set()
                raise

        with (
            closing(Staging(count, size + 2 * PAGE)) as staging,
            closing(IOPool(count, "raykeep-read")) as threads,
        ):
            try:
                for future in [threads.submit(work, staging.take()) for _ in range(count)]:
                    future.result()
            finally:
                failed.set()

    def _pieces(self, request: ReadRequest, size: int) -> Iterator[tuple[ReadRequest, int, int]]:
        """Yield the whole segments that cover a request, in runs of at most `size` bytes."""
        total = dtypes.nbytes(self.manifest.arrays[request.key].dtype, request.chunk.shape)
        end = min(-(-request.stop // SEGMENT) * SEGMENT, total)
        for start in range(request.start - request.start % SEGMENT, end, size):
            yield request, start, min(start + size, end)

    def _read_piece(self, request: ReadRequest, start: int, stop: int, buffer: Buffer) -> None:
        chunk = request.chunk
        path = self.folder / chunk.file
        try:
            at = read_range(
                path, chunk.start + start, chunk.start + stop, buffer, direct=self.manifest.synced
            )
        except OSError as error:
            kind = Damaged if isinstance(error, FileNotFoundError) else Unreadable
            raise kind(f"cannot read {request.key} from {path}: {error.strerror}") from error
        for first in range(start, stop, SEGMENT):
            last = min(first + SEGMENT, stop)
            here = at + first - start
            if checksum(buffer.view[here : here + last - first]) != chunk.sums[first // SEGMENT]:
                raise Damaged(
                    f"{path} is damaged: the checksum of {request.key} does not match "
                    f"in bytes {chunk.start + first} to {chunk.start + last}"
                )
        if request.target is not None:
            request.target.copy_in(start, stop, buffer, at)
