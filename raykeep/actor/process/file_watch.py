"""Records who changes the files that an actor's state maps: the actor itself, or someone else.

A checkpoint may be written back only over the actor's own writes, and the kernel does not say whose
a mapped write is. So each file is looked at before and after every changing call. A change between
calls is someone else's, and so is one during a call if inotify has seen another open or write the
file. The record is in the run folder, so that it also tells what happened while the actor was dead.
"""

import ctypes
import os
import struct
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import xxhash

from raykeep.calls.methods import Kind
from raykeep.errors import Refused
from raykeep.state.mappings import Mappings
from raykeep.state.open_guard import before_writes
from raykeep.store import documents
from raykeep.store.lease import Fenced, Lease
from raykeep.util import disk
from raykeep.util.log import ignored, ignoring
from raykeep.util.periodic import Periodic

_HEARTBEAT, _LONGEST_SILENCE = 0.1, 0.5
_CLOCK_TICK = 0.02  # by which a file's times may lag
_BLOCKS, _BLOCK_BYTES = 64, 4096
_IN_MODIFY, _IN_CLOSE_WRITE = 0x2, 0x8
_BUILDING = "building"  # in place of a running call's id
BUILT = "built"  # in place of that of the last write, for a file that the actor has made

_libc = ctypes.CDLL(None)


class Stamp(NamedTuple):
    """What differs once a file has changed. tmpfs does not date every mapped write."""

    inode: int = 0
    size: int = 0
    changed_ns: int = 0
    sample: int = 0

    @classmethod
    def of(cls, path: str) -> "Stamp":
        with ignoring(OSError), Path(path).open("rb", buffering=0) as file:
            found, digest = os.fstat(fd := file.fileno()), xxhash.xxh3_64()
            for start in range(0, found.st_size, max(found.st_size // _BLOCKS, _BLOCK_BYTES)):
                digest.update(os.pread(fd, _BLOCK_BYTES, start))
            return cls(found.st_ino, found.st_size, found.st_ctime_ns, digest.intdigest())
        return cls()


@dataclass
class WatchedFile:
    stamp: Stamp
    # The record covers the checkpoints that hold this token, and one whose contents have that hash.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    adopted: str | None = None
    last_write: str | None = None  # the id of the last call that may have written to it
    has_other_writer: bool = False


@dataclass
class _Record:
    files: dict[str, WatchedFile] = field(default_factory=dict)
    running: str | None = None  # the id of a call
    alive_at: float = 0.0


class _Events:
    """inotify's events: a write that is not through a mapping, or the close of a writable file."""

    def __init__(self) -> None:
        self._fd = -1
        self._paths: dict[int, str] = {}

    def watch(self, path: str) -> None:
        if self._fd < 0:
            self._fd = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        mask = _IN_MODIFY | _IN_CLOSE_WRITE
        self._paths[_libc.inotify_add_watch(self._fd, os.fsencode(path), mask)] = path

    def take(self) -> Iterator[tuple[str, int]]:
        with ignoring(OSError):  # there are no more, or the user's limit of watches is reached
            while data := os.read(self._fd, 1 << 16):
                for number, mask, _, _ in struct.iter_unpack("iIII", data):
                    yield self._paths.get(number, ""), mask

    def __del__(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)


class FileWatch:
    """It does nothing for an actor that maps no file for writing."""

    # From `recovering` on:
    _path: Path  # of the record
    _lease: Lease

    def __init__(self) -> None:
        self.interrupted: set[str] = set()  # the files that a call was writing to at the death
        self.rebuilt: set[str] = set()  # that `__init__` or a setup call has changed since
        self.replayed: set[str] = set()  # the ids of the calls that this recovery has replayed
        self.detached: set[str] = set()  # the files that a replay must not reach
        self._record = _Record()
        self._is_open = self._is_recovering = self._needs_a_save = False
        self._in_use: set[str] = set()
        self._opened: set[str] = set()  # for writing, by the running call
        self._closed: set[str] = set()  # meanwhile, by someone else
        self._overwritten: set[str] = set()  # likewise
        self._began = 0.0
        self._events = _Events()
        self._lock = threading.RLock()
        self._heartbeat: Periodic | None = None

    @property
    def files(self) -> dict[str, WatchedFile]:
        return self._record.files

    @property
    def consent(self) -> Path:
        """The file with which the user lets the next recovery overwrite what it cannot prove."""
        return self._path.with_name(f"overwrite-{self._path.stem}")

    def displaced(self, path: str) -> Path:
        """Return where to keep a file as a death in the middle of a call has left it."""
        return self._path.with_name(f"displaced-{self._path.stem}-{Path(path).name}")

    def follow(self, path: str, is_made: bool) -> tuple[str, str | None]:
        """Watch a file from now on. Returns its token and its last write, for a checkpoint."""
        with self._lock:
            if path not in self.files:
                self._in_use &= Mappings().paths()
                self.start_anew(path, wrote=BUILT if is_made else None)
                is_fresh = self.files[path].stamp.changed_ns / 1e9 > self._began - _CLOCK_TICK
                self._needs_a_save |= is_fresh and self._began > 0
            self._use(path)
            return self.files[path].token, self.files[path].last_write

    def start_anew(self, path: str, adopted: str | None = None, wrote: str | None = None) -> None:
        """Forget a file's past, as it now holds just what the actor's state has."""
        with ignoring(OSError):
            disk.sync(Path(path))  # a write to a page that is dirty already changes no time
        with self._lock:
            self.files[path] = WatchedFile(Stamp.of(path), adopted=adopted, last_write=wrote)
            self._use(path)
            self._store()

    def take_need_for_a_save(self) -> bool:
        """Say whether the actor has begun to write to a file that no checkpoint may have yet."""
        needs, self._needs_a_save = self._needs_a_save, False
        return needs

    def is_written_by_another_actor(self, path: str) -> bool:
        for other in set(self._path.parent.parent.glob("*/mapped-files*.json")) - {self._path}:
            if (found := _read(other).files.get(path)) and found.last_write not in (None, BUILT):
                return True
        return False

    def is_shared(self, path: str) -> bool:
        return self.files[path].has_other_writer or self.is_written_by_another_actor(path)

    @contextmanager
    def recovering(self, folder: Path, rank: int, lease: Lease) -> Iterator[None]:
        """Wrap a recovery. The first reads what the dead process has left."""
        if not self._is_open:
            self._path = folder / (f"mapped-files-{rank}.json" if rank else "mapped-files.json")
            self._record, self._lease, self._is_open = _read(self._path), lease, True
            self._judge_the_time_since_the_death()
        self.replayed.clear()
        with self._running(_BUILDING):
            self._is_recovering = True
            try:
                yield
            finally:
                self._is_recovering = False

    def during(self, call_id: str, kind: Kind) -> AbstractContextManager[None]:
        """Wrap a call. A read-only one writes nothing, so it counts as time between calls."""
        if self._is_recovering:
            self.replayed.add(call_id)
        if self._is_recovering or kind == Kind.READONLY:
            return nullcontext()
        builds = kind == Kind.SETUP
        self._began = 0.0 if builds else time.time()
        return self._running(_BUILDING if builds else call_id) if self.files else nullcontext()

    def note_what_was_rebuilt(self) -> None:
        with self._lock:
            self._look(_BUILDING)

    def _judge_the_time_since_the_death(self) -> None:
        running, dead_by = self._record.running, self._record.alive_at + _LONGEST_SILENCE
        for path, file in self.files.items():
            self._use(path)
            if (now := Stamp.of(path)) == file.stamp:
                continue
            was_alive = running and now.changed_ns / 1e9 < dead_by and now.inode == file.stamp.inode
            # One that has never been seen to write gets no benefit of the doubt.
            file.has_other_writer |= not (was_alive and file.last_write)
            if running not in (None, _BUILDING) and (was_alive or file.last_write):
                file.last_write = running
                self.interrupted.add(path)
            file.stamp = now

    @contextmanager
    def _running(self, call_id: str) -> Iterator[None]:
        with self._lock:
            self._look(None)
            self._record.running = call_id
            self._store()
        try:
            with before_writes(self._on_open) if self.files else nullcontext():
                yield
        except Exception:
            self._finish()
            raise
        self._finish()

    def _finish(self) -> None:
        with self._lock:
            self._look(self._record.running)
            self._record.running = None
            self._store()

    def _on_open(self, path: str, empties: bool) -> None:
        if path not in self.files:
            return
        self._opened.add(path)
        is_repeat = self._record.running == _BUILDING
        would_erase = is_repeat and empties and self.is_shared(path) and Path(path).exists()
        if path in self.detached or (would_erase and not self.consent.exists()):
            raise Refused(
                f"it opens {path} for writing again, which would erase what something else has "
                f'written there. Open it with mode "r+" if it exists; or, to let this actor '
                f"overwrite it, create {self.consent}"
            )

    def _look(self, call_id: str | None) -> None:
        """Put down each change since the last look to that call, or with None to someone else."""
        self._take_events()
        for path in self._in_use:
            if (now := Stamp.of(path)) == (file := self.files[path]).stamp:
                continue
            if call_id == _BUILDING:
                self.rebuilt.add(path)
            elif call_id is None or path in self._overwritten:
                file.has_other_writer = True
                file.last_write = file.last_write and (call_id or file.last_write)
            else:
                is_replaced = now.inode != file.stamp.inode and path not in self._opened
                file.has_other_writer |= is_replaced or path in self._closed
                self._needs_a_save |= not is_replaced and file.last_write is None
                file.last_write = file.last_write if is_replaced else call_id
            if now.inode != file.stamp.inode:
                self._events.watch(path)
            file.stamp = now
        for each in (self._opened, self._closed, self._overwritten):
            each.clear()

    def _take_events(self) -> None:
        for path, mask in self._events.take():
            if path not in self._opened:
                (self._overwritten if mask & _IN_MODIFY else self._closed).add(path)

    def _use(self, path: str) -> None:
        if path not in self._in_use:
            self._in_use.add(path)
            self._events.watch(path)
        if self._heartbeat is None:
            self._heartbeat = Periodic("watching mapped files", _HEARTBEAT, self._beat)
            self._heartbeat.start()

    def _beat(self) -> None:
        """Date the death, should one come: a later change is not this process's."""
        with self._lock:
            try:
                if self._record.running is None:
                    self._lease.check()
                    return
                self._take_events()
                if self._overwritten and self._record.running != _BUILDING:
                    self._look(self._record.running)
                self._store()
            except Fenced as error:
                ignored(error)
                assert self._heartbeat is not None
                self._heartbeat.stop()

    def _store(self) -> None:
        if self.files:
            self._record.alive_at = time.time()
            data = documents.encode(self._record)
            self._lease.write(self._path, data, durable=False)


def _read(path: Path) -> _Record:
    """A damaged one, as after a power cut, proves nothing."""
    return documents.read_if_sound(_Record, path) or _Record()
