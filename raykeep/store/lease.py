"""Fences off a process that has been replaced: it can change nothing, whenever it wakes.

A lease is a folder of the holder's own. The holder makes each file in it and renames it into
place, and removes a file by renaming it into the lease. Its successor deletes the folder, after
which the file system refuses every such rename. No lock or clock is involved, so this holds for a
paused process and for a rename that an NFS client sends again after a partition.
"""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raykeep.errors import RaykeepError
from raykeep.store.folder import RunFolder, file_name
from raykeep.store.states import RunState
from raykeep.util import disk
from raykeep.util.log import ignoring

_TRIES = 5
_open = disk.retried(os.open)


class Fenced(RaykeepError):
    """Another process has taken this one's place."""


class Lease:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    @disk.retried
    def for_actor(cls, folder: RunFolder, launch: int, actor: str, incarnation: int) -> "Lease":
        """Takes the lease from every earlier incarnation. Refuses one that comes too late."""
        lease = cls(folder.leases / str(launch) / file_name(actor) / str(incarnation))
        lease.path.mkdir(parents=True, exist_ok=True)
        others = [path for path in lease.path.parent.iterdir() if path != lease.path]
        info = folder.read_info()
        replaced = any(path.name.isdigit() and int(path.name) > incarnation for path in others)
        if replaced or info is None or (info.launch, info.state) != (launch, RunState.RUNNING):
            revoke(lease.path)
        lease.check()
        for path in others:
            revoke(path)
        return lease

    @classmethod
    def for_driver(cls, folder: RunFolder) -> "Lease":
        """Take the leases of all earlier launches. The caller must hold the folder's lock."""
        revoke(folder.leases)
        lease = cls(folder.leases / f"driver-{uuid.uuid4().hex[:8]}")
        lease.path.mkdir(parents=True)
        return lease

    def is_held(self) -> bool:
        try:
            # On NFS an open asks the server, where a stat may be answered from the cache.
            os.close(_open(self.path, os.O_RDONLY))
        except OSError as error:
            if disk.is_gone(error):
                return False
            raise
        return True

    def check(self) -> None:
        """Raise if the lease is lost. A successor reads all that was written before it returns."""
        if not self.is_held():
            raise Fenced(f"another process has taken over from this one, and removed {self.path}")

    def scratch(self, name: str) -> Path:
        """Return an unused path inside the lease, at which to make something."""
        return self.path / f"{name}.{uuid.uuid4().hex[:8]}"

    def put(self, made: Path, path: Path, *, durable: bool = True) -> None:
        """Rename something that was made inside the lease into place."""
        with self._or_fenced():
            disk.retried(made.replace)(path)
        if durable:
            disk.sync(path.parent)

    def write(self, path: Path, data: bytes, *, durable: bool = True) -> None:
        with self._or_fenced():
            disk.replace_file(path, data, durable=durable, scratch=self.scratch(path.name))

    def take_in(self, path: Path) -> Path | None:
        """Move a file or a folder into the lease. None if there was none."""
        try:
            with self._or_fenced():
                return path.rename(self.scratch(path.name))
        except FileNotFoundError:
            return None

    def remove(self, path: Path) -> None:
        """Remove a file or folder at once, so that a kill leaves no half of it under its name."""
        if (taken := self.take_in(path)) is not None:
            if taken.is_dir():
                disk.remove_tree(taken)
            else:
                taken.unlink()

    @contextmanager
    def _or_fenced(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self.check()
            raise


def revoke(path: Path) -> None:
    """Delete a lease, or a folder of leases, even while its holder is writing in it."""
    # Renamed first, so that no half-deleted checkpoint can still be put in place from it.
    with ignoring(FileNotFoundError):
        path.rename(path.with_name(f"{path.name}.revoked-{uuid.uuid4().hex[:8]}"))
    for gone in path.parent.glob(f"{path.name}.revoked-*"):
        for _ in range(_TRIES):
            disk.remove_tree(gone)
            if not gone.exists():
                break
