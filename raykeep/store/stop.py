"""Passes a request to stop through the run folder, and decides between several of them."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from raykeep.errors import RaykeepError
from raykeep.store import documents
from raykeep.store.folder import RunFolder
from raykeep.store.states import Ending, RunState
from raykeep.util import disk
from raykeep.util.log import ignoring


@dataclass(frozen=True)
class StopRequest:
    """A request to stop. While it is there, a signal that goes to the whole job ends no actor."""

    cause: str
    evidence: str
    grace: float | None = None  # None for the job's own

    def announcement(self, grace: float) -> str:
        hint = " (a second Ctrl-C stops at once)" * (self.cause == "interrupted")
        when = f"within {grace:g} s{hint}" if grace else "at once"
        return f"stopping {when}: {self.evidence}"

    def ending(self) -> Ending:
        return Ending(RunState.STOPPED, self.cause, [self.evidence])


def read_stop(folder: RunFolder) -> StopRequest | None:
    with ignoring(OSError, RaykeepError):
        return documents.read(StopRequest, folder.stop) if disk.exists(folder.stop) else None
    return None


def write_stop(folder: RunFolder, stop: StopRequest) -> None:
    documents.write(folder.stop, stop, durable=False)


class StopArbiter:
    """Obeys the request with the earliest deadline. The driver and the supervisor each have one."""

    def __init__(self, grace: float, announce: Callable[[str], None]) -> None:
        self.grace = grace
        self.stop: StopRequest | None = None
        self.since = self.deadline = math.inf  # by `time.monotonic`
        self._announce = announce
        self._seen: dict[RunFolder, StopRequest] = {}

    def request(self, stop: StopRequest) -> None:
        grace, now = self.grace if stop.grace is None else stop.grace, time.monotonic()
        if now + grace < self.deadline:
            self.stop, self.since, self.deadline = stop, min(self.since, now), now + grace
            self._announce(stop.announcement(grace))

    def read(self, folder: RunFolder) -> StopRequest | None:
        """Return the request that is in `folder`, and take it up if it is new."""
        found = read_stop(folder)
        if found is not None and found != self._seen.get(folder):
            self._seen[folder] = found
            self.request(found)
        return found

    def write(self, folder: RunFolder, stop: StopRequest) -> None:
        """Leave a request in `folder` for the job's other processes, if the disk takes it."""
        with ignoring(OSError):
            write_stop(folder, stop)
            self._seen[folder] = stop
