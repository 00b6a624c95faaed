"""Brings a mirror up to date with a run's newest snapshot and its kept ones."""

import os
import time
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from raykeep.errors import RaykeepError
from raykeep.history import snapshot_files
from raykeep.mirror import layout
from raykeep.mirror.address import Address
from raykeep.mirror.layout import INDEXES, OWNER, PIECES, Index, Owner
from raykeep.mirror.screen import HoldsSecret, Screen
from raykeep.mirror.store import Store
from raykeep.redaction.recognising import Secret
from raykeep.store import documents, snapshots
from raykeep.store.folder import DRIVER, RunFolder, RunInfo
from raykeep.store.lease import Lease
from raykeep.store.mark import Health, Mark, read_mark
from raykeep.store.mirror_state import MirrorState, read_mirror_state
from raykeep.store.warnings import write_warning
from raykeep.util import disk
from raykeep.util.log import ignoring

_NEWEST_KEPT = 2  # so that one damaged piece need not cost the run
_TOKENS_KEPT = 2  # the mirror's, and the one that may or may not have replaced it
_CLOCK_TICK = 2.0  # of the coarsest file system

Pieces = list[tuple[str, int]]


class Foreign(RaykeepError):
    """The mirror is not this run's to write."""


class Pruned(Exception):
    """The run has dropped a snapshot before it could be linked."""


class Job(NamedTuple):
    """What one launch's uploads are given."""

    folder: RunFolder
    launch: int
    lease: Lease
    address: Address
    budget: int
    driver: int  # its pid
    command: str | None = None  # as in `Owner`
    inherited: str | None = None  # the token of a run that was lost before its first snapshot
    secrets: tuple[Secret, ...] = ()

    def warn(self, text: str) -> None:
        with ignoring(OSError):
            text = f"the mirror {self.address.shown} {text}"
            write_warning(self.folder, self.launch, DRIVER, "mirror", text, step=None)


class Uploader:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._screen = Screen()
        self._folder = job.folder
        self._size = layout.piece_size(job.budget)
        self._threads = layout.threads(job.budget, self._size)
        self.bytes_at_once = self._size * self._threads
        self._token = uuid.uuid4().hex
        self._indexes: dict[str, Index] = {}  # in the mirror, by name
        self._hashed: dict[tuple[int, ...], Pieces] = {}  # by a file's inode, size and time
        self._synced: list[Mark] | None = None
        self._stored: dict[str, int | None] = {}  # the mirror's pieces
        self.left_out: dict[int, str] = {}  # why a kept snapshot is not uploaded, by its step
        self.progress_at = time.monotonic()
        uri = job.address.shown
        earlier = read_mirror_state(job.folder) or MirrorState(uri)
        self.state = earlier if earlier.uri == uri else MirrorState(uri, writers=earlier.writers)

    def record(self, **changes: Any) -> None:
        self.state = replace(self.state, **changes)
        self._job.lease.write(self._folder.mirror, documents.encode(self.state))

    def wanted(self) -> list[Mark]:
        """Return the newest whole snapshot, and then the kept ones."""
        last = read_mark(self._folder)
        whole = list(snapshots.whole(self._folder))
        if last is None or not whole or not whole[0].step:
            return []
        # The last healthy one would double the traffic, so it goes only if the newest is in doubt.
        is_in_doubt = bool(last.health.trouble or whole[0].health.trouble or last.health.metric)
        health = Health(healthy=last.health.healthy if is_in_doubt else None)
        kept = snapshots.kept_steps(whole, replace(last, health=health))
        return [whole[0], *(each for each in whole[1:] if each.step in kept)]

    def is_behind(self) -> bool:
        return self.wanted() != self._synced

    def sync(self) -> None:
        """Upload what is missing, and then delete what nothing needs."""
        store, wanted, info = Store(self._job.address), self.wanted(), self._folder.read_info()
        assert info is not None
        store.require_present()
        self._take(store)
        if wanted:
            self._list(store)
            kept = [each.step for each in wanted[1:]]
            names = {self._upload(store, info, wanted[0], kept, is_newest=True)}
            if self.state.step != wanted[0].step or self.state.error:
                self.record(step=wanted[0].step, time=round(time.time(), 3), error=None)
            for each in (each for each in wanted[1:] if each.step not in self.left_out):
                try:
                    with ignoring(Pruned):
                        names.add(self._upload(store, info, each, [], is_newest=False))
                except HoldsSecret as error:
                    self.left_out[each.step] = str(error)
            self._prune(store, info, names)
        if self.state.error:
            self.record(error=None)
        self._synced = wanted

    def _take(self, store: Store) -> None:
        """Make sure that the mirror is this launch's, or raise."""
        self._job.lease.check()
        owner = layout.read_owner(store)
        if owner is not None and owner.writer == self._token:
            return
        if owner is not None and owner.writer not in (*self.state.writers, self._job.inherited):
            raise Foreign(
                "it belongs to another run, or to a copy of this one that has gone on elsewhere. "
                "Name another mirror; or to go on from that one, start with an empty run folder "
                "and snapshots.adopt_mirror=true (adopt_mirror=True)"
            )
        if owner is None and (stranger := layout.stranger_in(store)):
            raise Foreign(f"it holds {stranger}, and is no raykeep mirror. Name an empty one")
        writers = [*([owner.writer] if owner else self.state.writers), self._token]
        self.record(writers=writers[-_TOKENS_KEPT:])
        info = self._folder.read_info()
        own = info.config if info else {}, str(self._folder.path), self._job.command
        store.put(OWNER, documents.encode(Owner(self._token, *own)))

    def _list(self, store: Store) -> None:
        self._stored, known, self._indexes = store.sizes(PIECES), self._indexes, {}
        for name in layout.index_names(store):
            self.progress_at = time.monotonic()
            with ignoring(documents.UnreadableFile):
                self._indexes[name] = known.get(name) or layout.read_index(store, name)

    def _upload(
        self, store: Store, info: RunInfo, snapshot: Mark, kept: list[int], *, is_newest: bool
    ) -> str:
        """Return the name of the snapshot's index, once all that it needs is in the mirror."""
        stage = RunFolder(self._job.lease.scratch("mirror"))
        try:
            try:
                snapshot_files.link_snapshot(self._folder, stage, snapshot)
            except (FileNotFoundError, RaykeepError):
                if snapshot in self.wanted():
                    raise
                raise Pruned from None
            mark = layout.checksum(stage.snapshot(snapshot.step).read_bytes())
            if name := self._whole_index(info, mark, kept if is_newest else None):
                return name
            sizes = {path: path.stat().st_size for path in snapshot_files.files_in(stage.path)}
            files = {
                str(p.relative_to(stage.path)): self._send(store, p, n) for p, n in sizes.items()
            }
        finally:
            disk.remove_tree(stage.path)
        for path, size in snapshot_files.log_sizes(self._folder, snapshot).items():
            files[path.name] = self._send(store, path, size, is_a_log=True)
        run = documents.encode(snapshot_files.info_at(info, snapshot))
        newest = max(map(layout.number_of, layout.index_names(store)), default=0)
        name = layout.index_name(newest + 1 if is_newest else 0, snapshot.step)
        self._take(store)
        layout.write_index(
            store, name, index := Index(snapshot.step, mark, run.decode(), kept, files)
        )
        self._indexes[name] = index
        return name

    def _whole_index(self, info: RunInfo, mark: str, kept: list[int] | None) -> str | None:
        """Find that snapshot in the mirror. With `kept` it must be the newest, and say those."""
        for name in sorted(self._indexes, reverse=True)[: None if kept is None else 1]:
            index = self._indexes[name]
            is_current = index.is_in_history_of(info) and kept in (None, index.kept)
            if index.mark == mark and is_current and index.pieces().items() <= self._stored.items():
                return name
        return None

    def _send(self, store: Store, path: Path, size: int, *, is_a_log: bool = False) -> Pieces:
        """Upload the pieces of a file's first bytes that the mirror lacks, and return all."""
        with path.open("rb", buffering=0) as file:
            stat = os.fstat(file.fileno())
            key = stat.st_ino, stat.st_mtime_ns, size
            known = None if is_a_log else self._hashed.get(key)
            if known is not None and all(self._stored.get(name) == n for name, n in known):
                return known

            def send(start: int) -> tuple[str, int]:
                piece = fd, start, count = file.fileno(), start, min(self._size, size - start)
                screen, what = self._screen, "/".join(path.parts[-4:])
                data = screen.of_a_log(*piece) if is_a_log else screen.of_state(*piece, what)
                if len(data) != count:
                    raise OSError(f"{path.name} has become shorter")
                if "checkpoints" in path.parts:  # whereas a version is about to be read again
                    os.posix_fadvise(fd, start, count, os.POSIX_FADV_DONTNEED)
                if self._stored.get(name := layout.checksum(data)) != count:
                    store.put(f"{PIECES}/{name}", data)
                    self._stored[name] = count
                self.progress_at = time.monotonic()
                return name, count

            pieces = list(layout.in_parallel(send, range(0, size, self._size), self._threads))
        if time.time() - stat.st_mtime > _CLOCK_TICK:  # or a later file could have the same key
            self._hashed[key] = pieces
        return pieces

    def _prune(self, store: Store, info: RunInfo, wanted: set[str]) -> None:
        newest: dict[int, str] = {}  # by step
        for name, index in sorted(self._indexes.items(), reverse=True):
            if layout.number_of(name) and index.is_in_history_of(info):
                newest.setdefault(index.step, name)
        needed = wanted | set(list(newest.values())[:_NEWEST_KEPT])
        self._take(store)
        for name in set(layout.index_names(store)) - needed:
            store.delete(f"{INDEXES}/{name}")
        self._indexes = {name: self._indexes[name] for name in needed}
        used = {piece for index in self._indexes.values() for piece in index.pieces()}
        unused = [f"{PIECES}/{name}" for name in self._stored.keys() - used]
        for _ in layout.in_parallel(store.delete, unused, self._threads):
            self.progress_at = time.monotonic()
        self._hashed = {k: v for k, v in self._hashed.items() if used.issuperset(dict(v))}
