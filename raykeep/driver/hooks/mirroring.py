"""Connects a launch to its mirror: it fills an empty run folder, and has the snapshots uploaded."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from raykeep import timeouts
from raykeep.driver.console import say
from raykeep.driver.hooks.base import Loop, RunHook
from raykeep.driver.launch.claim import Claim, lock_folder
from raykeep.driver.launch.stop_handler import StopHandler
from raykeep.errors import RaykeepError
from raykeep.history.settings import Settings
from raykeep.mirror import download
from raykeep.mirror.address import Address
from raykeep.mirror.layout import Owner, checksum
from raykeep.mirror.process import MirrorProcess
from raykeep.mirror.upload import Job
from raykeep.redaction import known
from raykeep.redaction.hiding import redact
from raykeep.redaction.recognising import Grade
from raykeep.store import snapshots
from raykeep.store.folder import RunFolder
from raykeep.store.lease import Lease, revoke
from raykeep.store.mark import finished_steps
from raykeep.store.mirror_state import read_mirror_state
from raykeep.util.log import ignoring

_SECONDS_TO_SAY = 3.0


class Mirroring(RunHook):
    def __init__(self, folder: RunFolder, address: Address, budget: int) -> None:
        self._folder = folder
        self._address = address
        self._budget = budget
        self._command = checksum(repr(redact(sys.argv, Grade.CERTAIN)).encode())
        self._warnings: list[str] = []
        self._inherited: str | None = None
        self._job: Job | None = None
        self._process: MirrorProcess | None = None

    def restore_if_new(self, settings: Settings | None, *, adopt: bool = False) -> None:
        """Fetch the run, if its folder has no finished step and the mirror has one.

        Without `adopt`, the mirror must be known to be this run's.
        """
        folder = self._folder
        with folder.writing(), ExitStack() as stack:
            if not self._is_new():
                return
            stack.callback(lock_folder(folder).release)
            stack.callback(revoke, folder.leases)
            if self._is_new():
                self._restore(Lease.for_driver(folder), settings, adopt=adopt)

    def _is_new(self) -> bool:
        """One that has only lost its mark may hold more than the mirror does."""
        folder, state = self._folder, read_mirror_state(self._folder)
        if not folder.path.is_dir() or folder.mark.exists():
            return not folder.path.exists()
        return (state is not None and state.restoring) or not any(snapshots.stored_steps(folder))

    def _restore(self, lease: Lease, settings: Settings | None, *, adopt: bool) -> None:
        address = self._address
        try:
            contents = download.look(address, 2 * timeouts.current.mirror, say)
        except (OSError, ValueError) as error:
            raise RaykeepError(
                f"the mirror {address} cannot be read: {address.explain(error)}. It may hold this "
                "run, so nothing is trained. The same command tries again; to start from step 0, "
                "name another mirror or none"
            ) from error
        if contents.stranger:
            raise RaykeepError(
                f"the mirror {address} holds {contents.stranger}, and is no raykeep mirror. Name "
                "the run's own, or an empty one"
            )
        step = None
        config = contents.indexes[0].info.config if contents.indexes else None
        if config is None and contents.owner is not None:
            config, self._inherited = contents.owner.config, contents.owner.writer
        if settings is not None and config is not None:
            settings.require_allowed(f"the mirror {address}", config, instead="mirror")
        if config is not None and not adopt:
            self._require_own(contents.owner, has_settings=bool(settings and config))
        if contents.indexes:
            try:
                step = download.restore(contents, self._folder, lease, self._budget, say)
            except OSError as error:
                raise RaykeepError(
                    f"the run in the mirror {address} cannot be fetched: {address.explain(error)}. "
                    "The same command tries again"
                ) from error
        if step is None and contents.damage:
            raise RaykeepError(
                f"the mirror {address} has no sound snapshot: {'; '.join(contents.damage)}. "
                "To start from step 0, name another mirror"
            )
        self._warnings += [f"is damaged: {text}" for text in contents.damage]

    def _require_own(self, owner: Owner | None, *, has_settings: bool) -> None:
        """Refuse unless this is the run's own folder, with its settings or else its command."""
        if owner is None or owner.folder is None:
            doubt = "does not say which run it is of"
        elif owner.folder != str(self._folder.path):
            doubt = f"is that of the run in {owner.folder}"
        elif not has_settings and owner.command != self._command:
            doubt = "was written by another command, and there is no config to compare"
        else:
            return
        raise RaykeepError(
            f"the mirror {self._address} {doubt}. For a new run, name another mirror. To go on "
            f"with that run in {self._folder.path}, which then takes the mirror over, give "
            "snapshots.adopt_mirror=true (adopt_mirror=True)"
        )

    @contextmanager
    def during(self, claim: Claim, stop_handler: StopHandler) -> Iterator[None]:
        """Serve a launch. One that finishes or is stopped then waits for its last upload."""
        where = claim.folder, claim.info.launch, claim.lease
        writer = os.getpid(), self._command, self._inherited
        self._job = Job(*where, self._address, self._budget, *writer, known.current())
        for text in self._warnings:
            self._job.warn(text)
        try:
            yield
            self._finish(stop_handler.seconds_to_close)
        except SystemExit:
            self._finish(stop_handler.seconds_to_close)
            raise
        finally:
            if self._process is not None:
                self._process.close()

    def on_loop_start(self, loop: Loop) -> None:
        assert self._job is not None
        try:
            self._process = MirrorProcess(self._job)
        except OSError as error:
            self._job.warn(f"is not written, as its process cannot start: {error.strerror}")

    def _finish(self, seconds_left: Callable[[], float]) -> None:
        """Wait for the last snapshot's upload, within a stop's grace, and say what is missing."""
        if self._process is None:
            return
        say_at = time.monotonic() + _SECONDS_TO_SAY
        with ignoring(OSError, RaykeepError):
            self._process.finish()
            while self._process.is_running() and seconds_left() > 0:
                if time.monotonic() > say_at:
                    say_at = math.inf
                    say(f"uploading the last snapshot to {self._address}")
                time.sleep(0.05)
            state = read_mirror_state(self._folder)
            if (behind := finished_steps(self._folder) - ((state and state.step) or 0)) > 0:
                why = f": it {state.error}" if state and state.error else ""
                say(f"warning: the mirror {self._address} lacks the last {behind} steps{why}")
