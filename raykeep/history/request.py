"""Stores the request that a run go back to a snapshot, from when it is made until it is met.

A rollback is certain, and lies in `rollback.json`. The request of a failed recovery lies in
`fallback.json`, so that it never replaces a rollback, and the user can withdraw it by deleting it.
"""

import itertools
import time
from dataclasses import dataclass, fields, replace
from typing import ClassVar

from raykeep.store import documents, snapshots
from raykeep.store.folder import RunFolder
from raykeep.store.lease import Lease
from raykeep.store.lineage import RECOVERY, Rollback
from raykeep.store.mark import Mark
from raykeep.upgrades.documents import REQUEST
from raykeep.util import disk


@dataclass(frozen=True)
class Request(Rollback):
    """Asks for the newest whole snapshot up to `step`. `by` says who asks, and `reason` why."""

    FORMAT: ClassVar = REQUEST

    actor: str = ""  # whose recovery has failed

    @classmethod
    def after_failure(cls, launch: int, actor: str, before: int, reason: str) -> "Request":
        """Ask for a snapshot `before` that step, as the actor's recovery cannot be trusted."""
        return cls(before - 1, None, time.time(), RECOVERY, launch, reason, actor=actor)

    def snapshot(self, folder: RunFolder) -> Mark | None:
        """Return the snapshot that it leads to now. A save that is under way may change that."""
        return snapshots.newest_before(folder, self.step + 1)

    def record(self) -> Rollback:
        """Return what `run.json` keeps of it."""
        return Rollback(*(getattr(self, each.name) for each in fields(Rollback)))


def write_request(folder: RunFolder, request: Request, lease: Lease | None = None) -> None:
    """Store it durably, through the process's lease if it has one. That commits a rollback."""
    path = folder.fallback
    if request.by != RECOVERY:
        taken = {each.name.partition("-")[0] for each in folder.path.glob("set-aside/*")}
        number = next(n for n in itertools.count(1) if str(n) not in taken)
        request = replace(request, set_aside=f"set-aside/{number}-step-{request.from_step}")
        path = folder.rollback
    (lease.write if lease else disk.replace_file)(path, documents.encode(request))


def read_request(folder: RunFolder) -> Request | None:
    """Return the request that is yet to be met. A rollback comes before a failed recovery's."""
    if rollback := documents.read(Request, folder.rollback):
        return rollback
    return documents.read_if_sound(Request, folder.fallback)  # the resume finds the reason again


def known_reason(folder: RunFolder, launch: int, actor: str, before: int) -> str | None:
    """Return the reason, if this launch has already made that request `after_failure`."""
    found = read_request(folder)
    if found is None or (found.launch, found.actor, found.step) != (launch, actor, before - 1):
        return None
    return found.reason


def describe_going_back(finished: int, snapshot: Mark) -> str:
    lost = finished - snapshot.step
    steps = "1 step is" if lost == 1 else f"{lost} steps are"
    cost = f"{steps} lost, and done again" if lost > 0 else "no finished step is lost"
    return f"its snapshot of step {snapshot.step}; {cost}"
