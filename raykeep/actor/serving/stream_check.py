"""Lets a stream that is made again go on only if it begins as it did before.

Ray runs a generator again after a death, or to rebuild a lost item, and passes on only the items
that the caller lacks. So each item's hash is written to the stream's file before the item leaves,
and a later run must repeat every item that is noted there.
"""

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from raykeep.actor.serving.item_hash import SIZE
from raykeep.calls.server_stream import RequestId
from raykeep.errors import RaykeepError
from raykeep.util import disk
from raykeep.util.log import ignoring

_ENDED_STREAMS_KEPT = 4096
_ADVICE = (
    "The rest is withheld, as the caller would get parts of two answers. Ask again, or have the "
    "arguments decide every item, as with a seed"
)


class StreamCheck:
    """One run of one stream. `what` names it in an error."""

    def __init__(self, fd: int, earlier: bytes, what: str, *, syncs: bool) -> None:
        self._fd = fd
        self._earlier = earlier
        self._what = what
        self._syncs = syncs
        self._offset = 0

    @property
    def unrepeated(self) -> int:
        """How many more items the caller may have had from an earlier run."""
        return max(len(self._earlier) - self._offset, 0) // SIZE

    async def admit(self, hashes: Sequence[bytes]) -> int:
        """Return how many of the next items may leave: those before the first that differs."""
        repeated = 0
        for each in hashes[: self.unrepeated]:
            if not self._earlier.startswith(each, self._offset):
                return repeated
            repeated, self._offset = repeated + 1, self._offset + SIZE
        if new := b"".join(hashes[repeated:]):
            disk.write_all(self._fd, new, self._offset)
            self._offset += len(new)
            if self._syncs:
                await asyncio.to_thread(os.fdatasync, self._fd)
        return len(hashes)

    def refusal(self, *, has_ended: bool) -> RaykeepError:
        done = self._offset // SIZE
        why = f"its item {done + 1} differed from the first time, or could not be compared"
        if has_ended:
            why = f"it ended after {done} of the {done + self.unrepeated} items that it had given"
        return RaykeepError(f"{self._what}, and {why}. {_ADVICE}")


class StreamNotes:
    """The files of one server's streams. With `syncs` they outlast the loss of its node.

    Those of the last few thousand that have ended are kept, as Ray may yet run one again. An older
    one leaves only a byte in a file of its caller's, which tells it from a stream that is new.
    """

    def __init__(self, folder: Path, label: str, *, syncs: bool) -> None:
        self._folder = folder
        self._label = label
        self._syncs = syncs
        found = sorted(folder.glob("*-*"), key=os.path.getmtime)
        names = (path.name.partition("-") for path in found)
        self._ended = dict.fromkeys(RequestId(caller, int(n)) for caller, _, n in names)

    @contextmanager
    def checking(
        self, method: str, request: RequestId, continues: Sequence[RequestId] = ()
    ) -> Iterator[StreamCheck]:
        """Surround a run of a stream, which must also begin as the ones that it `continues`."""
        what = (
            f"a stream of {self._label}.{method} was made again, since a process died or Ray lost "
            "an item"
        )
        earlier = max((self._read(each, what) for each in (request, *continues)), key=len)
        self._folder.mkdir(exist_ok=True)
        fd = os.open(self._path(request), os.O_WRONLY | os.O_CREAT, 0o600)
        self._ended.pop(request, None)
        try:
            disk.write_all(fd, earlier, 0)
            yield StreamCheck(fd, earlier, what, syncs=self._syncs)
        finally:
            os.close(fd)
            self._ended[request] = None
            if len(self._ended) > _ENDED_STREAMS_KEPT:
                with ignoring(OSError):  # its file then stays
                    self._forget(next(iter(self._ended)))

    def _path(self, request: RequestId) -> Path:
        return self._folder / f"{request.caller}-{request.number}"

    def _read(self, request: RequestId, what: str) -> bytes:
        with ignoring(FileNotFoundError):
            return disk.read_bytes(self._path(request))
        with ignoring(FileNotFoundError):
            if any(disk.read_bytes(self._folder / request.caller, request.number, 1)):
                raise RaykeepError(f"{what}, and it ended too long ago to be compared. {_ADVICE}")
        return b""

    def _forget(self, request: RequestId) -> None:
        del self._ended[request]
        fd = os.open(self._folder / request.caller, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            disk.write_all(fd, b"\1", request.number)
        finally:
            os.close(fd)
        self._path(request).unlink()
