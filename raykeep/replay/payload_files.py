"""Moves payloads to a journal's files, beside the call's own work where it can, and back."""

import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from raykeep._ray import shared_memory
from raykeep.calls.payload import Payload
from raykeep.store import payloads
from raykeep.store.documents import UnreadableFile
from raykeep.store.journal import Journal
from raykeep.store.lease import Lease
from raykeep.util import disk
from raykeep.util.log import ignoring


class PayloadWriter:
    def __init__(self, journal: Journal, pool: Path, lease: Lease) -> None:
        self._journal = journal
        self._pool = pool
        self._lease = lease
        self._writing = ThreadPoolExecutor(1, "raykeep-payloads")
        self._syncing = ThreadPoolExecutor(1, "raykeep-sync")
        self._begun: dict[int, tuple[Payload, Future[Path]]] = {}  # by id
        self._unsynced: list[Future[None]] = []

    def begin(self, given: Iterable[Payload]) -> None:
        """Start to store payloads for the running call's record. Returns once they may change."""
        for payload in given:
            may_change = payload.may_change
            stored = self._writing.submit(self._store, payload)
            self._begun[id(payload)] = payload, stored
            if may_change:
                stored.result()

    def name_of(self, payload: Payload) -> str:
        """Return the name of its file, once that would outlive this process."""
        if id(payload) in self._begun:
            return self._begun[id(payload)][1].result().name
        return self._store(payload).name

    def end_call(self) -> None:
        """Forget the call's files, which a later segment could not count on."""
        self._begun.clear()

    def sync(self) -> None:
        """Wait for the disk. With several nodes it is called for each record."""
        while self._unsynced:
            self._unsynced.pop().result()

    def _store(self, payload: Payload) -> Path:
        name = payloads.file_name(self._journal.segment, payload.digest)
        path = payloads.folder_of(self._journal.folder) / name
        payloads.store(path, self._pool, self._lease, payload.contents)
        # What is kept for a retry or a checkpoint then holds neither the heap nor the object store.
        payload.views = _mapped(path).views
        # At once, so that the step's end has little to wait for.
        self._unsynced.append(self._syncing.submit(_make_durable, path))
        return path


def _make_durable(path: Path) -> None:
    for each in (path, path.parent, path.parent.parent):
        with ignoring(FileNotFoundError):  # a checkpoint has made it unnecessary
            disk.sync(each)


def _mapped(path: Path) -> Payload:
    with path.open("rb") as file:
        mapping = shared_memory.map_file(file.fileno(), 0, os.fstat(file.fileno()).st_size, False)
    return Payload.in_file(memoryview(mapping).cast("B").toreadonly(), payloads.digest_of(path))


@disk.retried
def read(journal: Path, name: str) -> Payload:
    path = payloads.folder_of(journal) / name
    try:
        payloads.check(path)
        return _mapped(path)
    except FileNotFoundError:
        raise UnreadableFile(f"{path} is missing") from None
