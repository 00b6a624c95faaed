"""Takes a run folder for one driver, and refuses one that is not its to take."""

import math
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from raykeep import lock
from raykeep.driver.console import say
from raykeep.driver.resume_point import ResumePoint, clear_leftovers, resume_point
from raykeep.errors import RaykeepError
from raykeep.log import ignoring
from raykeep.store import documents, snapshots
from raykeep.store.folder import RunFolder, RunInfo
from raykeep.store.lease import Lease, revoke
from raykeep.store.mark import Mark
from raykeep.store.metrics import plain
from raykeep.store.states import Ending, RunState
from raykeep.store.supervision import FOLDER_VARIABLE, Announcement
from raykeep.supervisor.postmortem import record_silent_end

Settings = Mapping[str, Any] | None


_RESERVE_BYTES = 1 << 20


class Claim:
    """A run folder that this driver has locked, and the only writer of its `run.json` meanwhile."""

    def __init__(
        self, folder: RunFolder, lease: Lease, info: RunInfo, resume: ResumePoint | None
    ) -> None:
        self.folder = folder
        self.lease = lease
        self.info = info
        self.resume = resume
        self._lock = threading.Lock()

    @property
    def mark(self) -> Mark | None:
        """What this launch goes on from."""
        return self.resume.mark if self.resume else None

    def update(self, **changes: Any) -> None:
        with self._lock:
            self._write(replace(self.info, **changes))

    def end(self, ending: Ending) -> None:
        with self._lock:
            self.folder.reserve.unlink(missing_ok=True)  # the disk may be full
            self._write(ending.applied_to(self.info))

    def _write(self, info: RunInfo) -> None:
        self.info = info
        self.lease.write(self.folder.info, documents.encode(info) + b"\n")


@contextmanager
def claimed(folder: RunFolder, config: Settings, defaults: Settings = None) -> Iterator[Claim]:
    """Lock the folder, fence off earlier launches, and begin a new one."""
    try:
        held = _lock(folder)
    except OSError as error:
        raise folder.unwritable(error) from error
    with ExitStack() as stack:
        stack.callback(held.release)
        try:
            lease = Lease.for_driver(folder)
            stack.callback(_end_leases, folder, lease)
            claim = _begin_launch(folder, lease, config, defaults)
        except OSError as error:
            raise folder.unwritable(error) from error
        yield claim


def _end_leases(folder: RunFolder, lease: Lease) -> None:
    with ignoring(OSError):
        if lease.is_held():  # otherwise they are a later driver's
            revoke(folder.leases)


def _lock(folder: RunFolder) -> lock.Lock:
    folder.require_free_of_others()
    folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A short wait, since `raykeep status` holds the lock for an instant to test it.
    if held := lock.acquire(folder.lock, timeout=1.0):
        return held
    info = folder.read_info()
    raise folder.in_use(info.driver_pid if info else None)


def _announce(claim: Claim) -> None:
    if supervisor := os.environ.get(FOLDER_VARIABLE):
        announcement = Announcement(str(claim.folder.path), claim.info.launch)
        with ignoring(OSError):  # it is on another machine, or gone
            documents.write(RunFolder(Path(supervisor)).announcement, announcement)


def _begin_launch(folder: RunFolder, lease: Lease, config: Settings, defaults: Settings) -> Claim:
    if death := record_silent_end(
        folder, supervisor_is_gone=not lock.is_held(folder.supervisor_lock)
    ):
        say(f"last time, {death.report()}")
    earlier, resume = folder.read_info(), resume_point(folder)
    info = RunInfo(
        earlier.launch + 1 if earlier else 1, RunState.RUNNING, os.getpid(), config=flat(config)
    )
    if earlier is not None and resume is not None:
        if config is not None:
            require_same_config(folder, earlier, config, defaults)
        # A new key is stored from now on, so that a later change of its default is noticed.
        known = info.config | earlier.config
        info = replace(info, steps=earlier.steps, config=known, summary=earlier.summary)
    elif _has_rows_of_several_steps(folder):
        way = ""
        if snapshot := snapshots.newest_before(folder, math.inf):
            way = (
                f"; to go on from step {snapshot.step}, copy {folder.snapshot(snapshot.step)} there"
            )
        raise RaykeepError(
            f"{folder.mark} is missing, and the run cannot be resumed without it{way}"
        )
    if earlier is None and folder.path.stat().st_uid == os.geteuid():
        folder.path.chmod(0o700)  # journals hold pickles: who can write here can run code
    claim = Claim(folder, lease, info, resume)
    claim.update()
    _announce(claim)
    # An actor of the last launch may have started since, and found its launch still current.
    revoke(folder.leases / str(info.launch - 1))
    clear_leftovers(folder, resume)
    with ignoring(OSError):
        folder.reserve.write_bytes(os.urandom(_RESERVE_BYTES))  # which no file system compresses
    for path in (folder.watch(info.launch), folder.actors, folder.versions, folder.snapshots):
        path.mkdir(parents=True, exist_ok=True)
    return claim


def _has_rows_of_several_steps(folder: RunFolder) -> bool:
    """Say whether the metrics show finished steps. A single row may be of an uncommitted one."""
    if not folder.metrics.exists():
        return False
    with folder.metrics.open("rb") as file:
        return bool(file.readline() and file.readline())


def flat(config: Settings, prefix: str = "") -> dict[str, Any]:
    """Flatten nested settings to dotted keys with JSON values."""
    values: dict[str, Any] = {}
    for key, value in (config or {}).items():
        if isinstance(value, Mapping):
            values |= flat(value, f"{prefix}{key}.")
            continue
        try:
            values[f"{prefix}{key}"] = plain(value)
        except TypeError as error:
            raise RaykeepError(f"the config's {prefix}{key} cannot be stored: {error}") from error
    return values


def require_same_config(
    folder: RunFolder, info: RunInfo, config: Settings, defaults: Settings
) -> None:
    """Refuse a resume with other settings. A key that either side lacks has its default there."""
    then, now = flat(defaults) | info.config, flat(defaults) | flat(config)
    differences = [
        f"{key} was {then.get(key, 'not set')!r} and is now {now.get(key, 'not set')!r}"
        for key in sorted(then.keys() | now.keys())
        if then.get(key, ...) != now.get(key, ...)
    ]
    if differences:
        raise RaykeepError(
            f"{folder.path} holds a run with another config: {'; '.join(differences)}. "
            "Put that back to resume it, or choose a new run folder"
        )
