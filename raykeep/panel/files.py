"""Follows a run's files, and reads again only what has changed."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import orjson

from raykeep.errors import RaykeepError
from raykeep.util.log import ignored, ignoring

T = TypeVar("T")
_CHUNK, _REMEMBERED = 1 << 20, 4096
_SETTLED_SECONDS = 2.0  # a second change within a tick of the file system's clock leaves no trace


@dataclass(frozen=True)
class Entry(Generic[T]):
    value: T
    revision: int
    stamp: tuple[int, ...]


class Documents(Generic[T]):
    """Files that are replaced whole. `revision` rises with each change."""

    def __init__(self, read: Callable[[Path], T | None]) -> None:
        self._read = read
        self._listed = 0, 0.0  # the folder's time of change, and when that was first seen
        self._is_settled = False
        self.entries: dict[Path, Entry[T]] = {}
        self.problems: dict[Path, str] = {}
        self.revision = 0

    def values(self) -> list[T]:
        return [entry.value for entry in self.entries.values()]

    def follow_folder(self, folder: Path) -> None:
        try:
            fd = os.open(folder, os.O_RDONLY)  # on NFS, only an open asks the server
        except FileNotFoundError:
            self.follow([])
            return
        changed = os.fstat(fd).st_mtime_ns
        os.close(fd)
        if changed != self._listed[0]:
            self._listed, self._is_settled = (changed, time.monotonic()), False
        if not self._is_settled:
            self._is_settled = time.monotonic() - self._listed[1] > _SETTLED_SECONDS
            self.follow(list(folder.glob("[!.]*.json")))

    def follow(self, paths: list[Path]) -> None:
        entries, self.problems, next_revision = {}, {}, self.revision + 1
        for path in paths:
            try:
                status = path.stat()
                stamp = status.st_ino, status.st_mtime_ns, status.st_size
                if (known := self.entries.get(path)) and known.stamp == stamp:
                    entries[path] = known
                elif (value := self._read(path)) is not None:
                    entries[path], self.revision = Entry(value, next_revision, stamp), next_revision
            except FileNotFoundError:
                pass
            except (OSError, RaykeepError) as error:
                self.problems[path] = str(error)
        if len(entries) != len(self.entries):
            self.revision = next_revision
        self.entries = entries


class Rows:
    """A JSON Lines file that only grows. Lines without the whole number `key` are passed over."""

    def __init__(self, path: Path, key: str = "step") -> None:
        self._path, self._key = path, key
        self._last = b""  # of what has been read
        self.offset = 0

    def is_replaced(self) -> bool:
        """Say whether what was read last is no longer there. An inode's number may be reused."""
        with ignoring(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self.offset - len(self._last))
            return file.read(len(self._last)) != self._last
        return bool(self._last)

    def new(self, end: int | None = None) -> Iterator[list[dict[str, Any]]]:
        with ignoring(FileNotFoundError), self._path.open("rb") as file:
            end = os.fstat(file.fileno()).st_size if end is None else end
            file.seek(self.offset)
            while self.offset < end:
                data = file.read(min(_CHUNK, end - self.offset))
                data += b"" if data.endswith(b"\n") else file.readline()
                if not (data := data[: data.rfind(b"\n") + 1]):
                    return
                self.offset += len(data)
                self._last = (self._last + data[-_REMEMBERED:])[-_REMEMBERED:]
                file.seek(self.offset)
                yield _parsed(data.split(b"\n"), self._key)


def _parsed(lines: list[bytes], key: str) -> list[dict[str, Any]]:
    try:
        rows = orjson.loads(b"[%s]" % b",".join(filter(None, lines)))
    except ValueError as error:
        ignored(error)
        rows = []
        for line in lines:
            with ignoring(ValueError):
                rows.append(orjson.loads(line))
    return [row for row in rows if type(row) is dict and type(row.get(key)) is int]
