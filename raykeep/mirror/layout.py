"""Lays out a mirror: the pieces of files, an index for each snapshot, and who may write.

A piece is named for its checksum, so snapshots share what has not changed and an upload that was
cut off goes on where it was. An index is written after all its pieces, and is the commit.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, TypeVar

import xxhash

from raykeep.mirror.store import Store
from raykeep.store import documents
from raykeep.store.documents import UnreadableFile
from raykeep.store.folder import RunInfo
from raykeep.upgrades.documents import MIRROR_OWNER

T = TypeVar("T")
R = TypeVar("R")
OWNER, INDEXES, PIECES = "raykeep-mirror.json", "snapshots", "pieces"
_USUAL_PIECE, _LARGEST_PIECE = 8 << 20, 128 << 20
_ENOUGH_THREADS, _MOST_THREADS = 8, 32
_COPIES = 3  # of a piece in flight: as read, in pyarrow's buffer, and in the request
Digest = xxhash.xxh3_128


def piece_size(budget: int) -> int:
    """A large budget buys threads first, and then larger pieces.

    Those are powers of two, since a piece is shared only with uploads that cut the file alike.
    """
    affordable = 1 << (budget // (_COPIES * _ENOUGH_THREADS)).bit_length() >> 1
    return min(max(affordable, _USUAL_PIECE), _LARGEST_PIECE, budget // 4)


def threads(budget: int, size: int) -> int:
    return min(max(budget // (_COPIES * size), 1), _MOST_THREADS)


def in_parallel(task: Callable[[T], R], items: Iterable[T], count: int) -> Iterator[R]:
    """Map on `count` threads. An error cancels what has not begun."""
    pool = ThreadPoolExecutor(count)
    try:
        yield from pool.map(task, items)
    finally:
        pool.shutdown(cancel_futures=True)


def checksum(data: bytes) -> str:
    return Digest(data).hexdigest()


@dataclass(frozen=True)
class Owner:
    """Each launch writes a new token, so a copy of the run folder soon holds only stale ones."""

    FORMAT: ClassVar = MIRROR_OWNER

    writer: str
    config: dict[str, Any]  # for as long as there is no snapshot to tell the run by
    folder: str | None = None  # the run's own, on the machine that last wrote
    command: str | None = None  # a checksum of the driver's words, for a run that has no config


@dataclass(frozen=True)
class Index:
    step: int
    mark: str  # the checksum of the snapshot's own file
    run: str  # its `run.json`
    kept: list[int]  # the steps of the earlier snapshots that the run kept then
    files: dict[str, list[tuple[str, int]]]  # the checksum and size of each piece, by path

    @property
    def info(self) -> RunInfo:
        return documents.decode(RunInfo, self.run.encode(), Path("the mirror's run.json"))

    def is_in_history_of(self, info: RunInfo) -> bool:
        """Say whether no rollback since its upload has set it aside."""
        return all(each.step >= self.step for each in info.rollbacks[len(self.info.rollbacks) :])

    def pieces(self) -> dict[str, int]:
        return {name: size for pieces in self.files.values() for name, size in pieces}


def index_name(number: int, step: int) -> str:
    """The highest number is the newest. A kept snapshot that is uploaded late has 0."""
    return f"{number:012d}-{step:012d}"


def index_names(store: Store) -> list[str]:
    """Return them newest first."""
    return sorted(n for n in store.sizes(INDEXES) if re.fullmatch(r"\d{12}-\d{12}", n))[::-1]


def number_of(name: str) -> int:
    return int(name.partition("-")[0])


def write_index(store: Store, name: str, index: Index) -> None:
    body = documents.encode(index)
    store.put(f"{INDEXES}/{name}", checksum(body).encode() + b"\n" + body)


def read_index(store: Store, name: str) -> Index:
    path = Path(INDEXES, name)
    stated, _, body = (store.get(str(path)) or b"").partition(b"\n")
    if stated != checksum(body).encode():
        raise UnreadableFile(f"{path} is damaged: its checksum does not match")
    index = documents.decode(Index, body, path)
    for each in map(PurePosixPath, index.files):
        if each.is_absolute() or ".." in each.parts:
            raise UnreadableFile(f"{path} names {each}, which is outside a run folder")
    return index


def read_owner(store: Store) -> Owner | None:
    data = store.get(OWNER)
    return documents.decode(Owner, data, Path(OWNER)) if data else None


def stranger_in(store: Store) -> str | None:
    """Return an entry that neither an empty disk nor an upload that was cut off would have."""
    found = [n for n in store.sizes() if OWNER not in n and n not in (PIECES, "lost+found")]
    found += [f"{PIECES}/{n}" for n in store.sizes(PIECES) if not re.search("[0-9a-f]{32}", n)]
    return min(found, default=None)
