"""Takes a run folder for one driver, and refuses one that is not its to take."""

import os
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from raykeep.change.chance import ChanceWatch
from raykeep.driver.console import say
from raykeep.history import rollback
from raykeep.history.postmortem import record_silent_end
from raykeep.history.resume_point import ResumePoint, resume_point, withdraw_unfinished
from raykeep.history.settings import Settings
from raykeep.history.truncation import clear_leftovers
from raykeep.store import documents
from raykeep.store.folder import DRIVER, RunFolder, RunInfo
from raykeep.store.lease import Lease, revoke
from raykeep.store.lineage import Change
from raykeep.store.mark import Mark
from raykeep.store.states import Ending, RunState
from raykeep.store.supervision import FOLDER_VARIABLE, Announcement
from raykeep.store.warnings import write_warning
from raykeep.supervisor import job_secrets
from raykeep.util import lock
from raykeep.util.log import ignoring

_RESERVE_BYTES = 1 << 20


class Claim:
    """A run folder that this driver has locked, and the only writer of its `run.json` meanwhile."""

    def __init__(
        self,
        folder: RunFolder,
        lease: Lease,
        info: RunInfo,
        resume: ResumePoint | None,
        settings: Settings | None,
    ) -> None:
        self._settings = settings
        self.folder = folder
        self.lease = lease
        self.info = info
        self.resume = resume
        self.chance = ChanceWatch()  # over what a resumed script builds before its loop
        self.on_change: dict[str, Callable[..., object]] = {}  # as given to `run.keep`, by name
        self._lock = threading.Lock()

    @property
    def mark(self) -> Mark | None:
        """What this launch goes on from."""
        return self.resume.mark if self.resume else None

    @property
    def settings(self) -> dict[str, Any]:
        """This launch's, by their dotted keys, with the defaults and the secrets."""
        if self._settings is None:
            return self.info.config
        return self._settings.defaults | self._settings.given

    def info_from(self, mark: Mark) -> RunInfo:
        """Return what `run.json` is to say once this launch goes on from the mark."""
        return self._settings.applied_at(self.info, mark) if self._settings else self.info

    def changes_to_take(self, mark: Mark) -> list[Change]:
        """Return the change, if any, that the mark's state must take for this launch."""
        return [each for each in self._for_the_state(mark)[mark.changes :] if each.old or each.new]

    def all_changes(self) -> list[Change]:
        """Return what each of the run's changes means for its state, and last this launch's."""
        return self._for_the_state(self.resume.last or self.resume.mark) if self.resume else []

    def _for_the_state(self, mark: Mark) -> list[Change]:
        changes = self.info_from(mark).changes
        return [*map(self._settings.for_the_state, changes)] if self._settings else changes

    def warn(self, kind: str, step: int, text: str, *, steps_lost: int = 0) -> None:
        """Record a warning of the driver's own."""
        launch = self.info.launch
        write_warning(self.folder, launch, DRIVER, kind, text, step=step, steps_lost=steps_lost)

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
def claimed(folder: RunFolder, settings: Settings | None) -> Iterator[Claim]:
    """Lock the folder, fence off earlier launches, and begin a new one."""
    with ExitStack() as stack:
        with folder.writing():
            stack.callback(lock_folder(folder).release)
            lease = Lease.for_driver(folder)
            stack.callback(_end_leases, folder, lease)
            claim = _begin_launch(folder, lease, settings)
        yield claim


def lock_folder(folder: RunFolder) -> lock.Lock:
    folder.require_free_of_others()
    folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A short wait, since `raykeep status` holds the lock for an instant to test it.
    if held := lock.acquire(folder.lock, timeout=1.0):
        return held
    info = folder.read_info()
    raise folder.in_use(info.driver_pid if info else None)


def _begin_launch(folder: RunFolder, lease: Lease, settings: Settings | None) -> Claim:
    """Finish what the last launch has left, choose where to go on, and record the new launch."""
    supervisor_is_gone = not lock.is_held(folder.supervisor_lock)
    if death := record_silent_end(folder, supervisor_is_gone=supervisor_is_gone):
        say(f"last time, {death.report()}")
    if done := rollback.complete(folder, lease):
        say(f"the run is {done.describe()}; its later history is in {done.set_aside}")

    earlier, resume = folder.read_info(), resume_point(folder)
    if earlier is None:
        folder.make_private()
    elif resume is not None and settings is not None:
        settings = settings.spelt_as_in(earlier.config, *(each.old for each in earlier.changes))
        mark = resume.last or resume.mark
        settings.require_allowed(folder.path, earlier.after_changes(mark.changes).config)
    if earlier is not None and resume is not None:
        earlier = withdraw_unfinished(folder, earlier, resume)

    claim = Claim(folder, lease, _new_info(earlier, resume, settings), resume, settings)
    claim.update()
    _announce(claim)
    # An actor of the last launch may have started since, and found its launch still current.
    revoke(folder.leases / str(claim.info.launch - 1))
    clear_leftovers(folder, resume)
    with ignoring(OSError):
        folder.reserve.write_bytes(os.urandom(_RESERVE_BYTES))  # which no file system compresses
    watch = folder.watch(claim.info.launch)
    for path in (watch.path, folder.actors, folder.versions, folder.snapshots):
        path.mkdir(parents=True, exist_ok=True)
    return claim


def _new_info(
    earlier: RunInfo | None, resume: ResumePoint | None, settings: Settings | None
) -> RunInfo:
    """Return this launch's `run.json`. A run that starts over keeps only its id."""
    launch, run_id = (earlier.launch + 1, earlier.id) if earlier else (1, "")
    info = RunInfo(
        launch, RunState.RUNNING, os.getpid(), config=settings.config if settings else {}
    )
    if earlier is not None and resume is not None:
        info = replace(info.going_on_from(earlier), summary=earlier.summary)
    return replace(info, id=run_id or uuid.uuid4().hex)


def _announce(claim: Claim) -> None:
    if supervisor := os.environ.get(FOLDER_VARIABLE):
        job_secrets.tell_the_supervisor()
        announcement = Announcement(str(claim.folder.path), claim.info.launch)
        with ignoring(OSError):  # it is on another machine, or gone
            documents.write(RunFolder(Path(supervisor)).announcement, announcement)


def _end_leases(folder: RunFolder, lease: Lease) -> None:
    with ignoring(OSError):
        if lease.is_held():  # otherwise they are a later driver's
            revoke(folder.leases)
