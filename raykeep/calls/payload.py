"""Holds the large buffers of a pickled value out of band, wherever they already lie."""

import pickle
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import xxhash

from raykeep._ray import shared_memory

LARGE = 1 << 20  # bytes; a value with fewer is pickled in one piece
_ALIGNMENT = 64


class Payload:
    """The first view is the pickle itself, if that is large, and otherwise empty.

    A writable view is of memory that its owner may change, so it must be stored or copied first.
    """

    def __init__(self, *buffers: Any) -> None:
        self.views = [memoryview(each) for each in buffers]
        self.size = sum(view.nbytes for view in self.views)
        self._digest: str | None = None

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if protocol < 5:
            return Payload, tuple(map(bytes, self.views))
        return Payload, tuple(pickle.PickleBuffer(view.toreadonly()) for view in self.views)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Payload) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @property
    def may_change(self) -> bool:
        return not all(view.readonly for view in self.views)

    @property
    def digest(self) -> str:
        """The XXH3-128 of its `contents`."""
        if self._digest is None:
            hashed = xxhash.xxh3_128()
            for part in self.contents():
                for start in range(0, len(part), LARGE):  # as the hash keeps other threads waiting
                    hashed.update(part[start : start + LARGE])
            self._digest = hashed.hexdigest()
        return self._digest

    def contents(self) -> Iterator[bytes | memoryview]:
        """Yield the parts of its file: the number of views, their sizes, and each view, aligned."""
        views = self.views
        head = struct.pack(f"<{len(views) + 1}Q", len(views), *(each.nbytes for each in views))
        for part in (memoryview(head), *views):
            yield part
            yield bytes(-part.nbytes % _ALIGNMENT)

    @classmethod
    def in_file(cls, data: memoryview, digest: str) -> "Payload":
        """Undo `contents`, for a file whose checksum has matched."""
        (count,) = struct.unpack_from("<Q", data)
        views, at = [], 0
        for size in (8 * count + 8, *struct.unpack_from(f"<{count}Q", data, 8)):
            views.append(data[at : at + size])
            at += size + -size % _ALIGNMENT
        payload = cls(*views[1:])
        payload._digest = digest
        return payload

    def buffers(self) -> Sequence[Any]:
        """Return memory of its own for one unpickling, which that value may write to."""
        views = self.views[1:]
        return shared_memory.copy_on_write(views) or [bytearray(each) for each in views]
