"""Implements `raykeep rollback` and `raykeep fork`."""

import time
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from raykeep.checkpoint.staging import DEFAULT_BUDGET, parse_budget
from raykeep.errors import RaykeepError
from raykeep.history import rollback, snapshot_files
from raykeep.history.fork import fork
from raykeep.history.postmortem import record_silent_end
from raykeep.history.request import Request, write_request
from raykeep.store import launching, snapshots
from raykeep.store.folder import RunFolder, RunInfo
from raykeep.store.lease import Lease, revoke
from raykeep.store.lineage import USER, Rollback
from raykeep.store.mark import finished_steps
from raykeep.store.predecessors import read_predecessors
from raykeep.store.status import require_actors
from raykeep.util import disk, lock

_BUDGET = parse_budget(DEFAULT_BUDGET)
_INSTEAD = "Launch it with a new --dir, and have the trainer resume from a checkpoint of its own"


def _open(run: str, command: str) -> tuple[RunFolder, RunInfo]:
    folder = RunFolder(disk.local_path(run).resolve())
    require_actors(folder, command, _INSTEAD)
    if (info := folder.read_info()) is None:
        raise folder.not_a_run()
    return folder, info


def roll_back(arguments: Namespace) -> None:
    folder, info = _open(run := arguments.run, "rollback")
    _require_an_unsaved_training(folder)
    with folder.writing(), ExitStack() as stack:
        if lock.is_held(folder.supervisor_lock) or not (held := lock.acquire(folder.lock, 1.0)):
            raise RaykeepError(f"{run} is running; end it first, with `raykeep stop {run}`")
        stack.callback(held.release)
        stack.callback(revoke, folder.leases)
        record_silent_end(folder, supervisor_is_gone=True)
        done = _roll_back(folder, Lease.for_driver(folder), arguments.step, info.launch)
    if done is None:
        print(f"{run} stands at that snapshot already.")
        return
    print(f"{run} is {done.describe()}. The run's own command goes on from there.")
    print(f"The later history is in {Path(run, str(done.set_aside))}, a run folder of its own.")


def _require_an_unsaved_training(folder: RunFolder) -> None:
    """The next training of a series starts from the saved model, which no rollback changes."""
    for each in launching.read_trainings(folder)[:1]:
        saved = each.notes_of_trainer.get(launching.SAVED, {})
        if saved.get("first_step") == read_predecessors(folder).step:
            raise RaykeepError(
                f"{folder.path}'s training has saved its model in {saved['output']}, which a "
                "rollback would not undo. Begin a new job from an earlier model instead"
            )


def _roll_back(folder: RunFolder, lease: Lease, step: str | None, launch: int) -> Rollback | None:
    earlier = rollback.complete(folder, lease)
    snapshot, finished = snapshots.find(folder, step), finished_steps(folder)
    if snapshot.step == finished and folder.mark.exists():
        return earlier
    snapshot_files.verify(folder, snapshot, _BUDGET)
    write_request(folder, Request(snapshot.step, finished, time.time(), USER, launch), lease)
    return rollback.complete(folder, lease)


def fork_run(arguments: Namespace) -> None:
    run, new = arguments.run, arguments.new
    (parent, info), target = _open(run, "fork"), RunFolder(disk.local_path(new).resolve())
    snapshot = snapshots.find(parent, arguments.step)
    try:
        fork(parent, info, snapshot, target, _BUDGET)
    except OSError as error:
        raise RaykeepError(f"cannot fork {run} to {new}: {error}") from error
    print(f"{new} is a fork of {run} at step {snapshot.step}.")
    print("Give the run's own command with that folder, and --allow-change for other settings.")
