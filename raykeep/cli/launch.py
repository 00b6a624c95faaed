"""Implements `raykeep launch`, which runs the user's command under a supervisor and a hook."""

import json
import os
import sys
import time
import uuid
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from raykeep.checkpoint.staging import parse_budget
from raykeep.cli import config as configs
from raykeep.cli.guard import guarding, hand_over
from raykeep.errors import RaykeepError
from raykeep.mirror.address import Address
from raykeep.options import Divergence
from raykeep.recipes.config import Snapshots
from raykeep.store import launching
from raykeep.store.folder import RunFolder
from raykeep.store.launching import Launch
from raykeep.store.supervision import DEFAULT_GRACE
from raykeep.supervisor.config import Seat
from raykeep.supervisor.preflight import Needs, check_all
from raykeep.supervisor.seats import in_a_seat
from raykeep.supervisor.tier_check import check_fast_tier
from raykeep.util import disk, lock, plugin

OWN_KEYS = "snapshots.", "divergence."
_SUBMITTED = "RAYKEEP_SUBMITTED"  # see `raykeep.launch.ray_jobs`


@dataclass(frozen=True)
class Steering:
    """The overrides that are raykeep's, with a recipe's keys. The trainer never sees them."""

    snapshots: Snapshots = field(default_factory=Snapshots)
    divergence: Divergence = field(default_factory=Divergence)


def launch(arguments: Namespace) -> int:
    if not arguments.words:
        raise RaykeepError("launch needs a command after two dashes: launch -- bash train.sh")
    if others := [word for word in arguments.overrides if not word.startswith(OWN_KEYS)]:
        raise RaykeepError(
            f"before the two dashes, launch takes only snapshots.* and divergence.*, and not "
            f"{others[0].partition('=')[0]}; the command and its own settings go after them"
        )
    return launch_command(arguments, arguments.words, arguments.overrides)


def launch_command(arguments: Namespace, command: Sequence[str], overrides: Sequence[str]) -> int:
    name = arguments.dir or f"runs/launch-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    folder = own = RunFolder(disk.local_path(name).resolve())
    options = _options(arguments, overrides, folder)
    flags = _flags(arguments, overrides, folder)
    job = Launch(str(folder.path), uuid.uuid4().hex, flags, options)
    with folder.writing():
        if submitted := os.environ.pop(_SUBMITTED, None):
            launch_id, job_name, _ = json.loads(submitted)
            job, own = replace(job, id=launch_id), RunFolder(job.files.jobs / job_name)
            folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            own.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.supervisor_lock.touch()
        else:
            _require_free(folder)
    job = replace(job, supervisor=str(own.path), has_own_grace=arguments.grace is not None)
    advice = f"raykeep: the run folder is {folder.path}; give it as --dir to go on later"
    grace = DEFAULT_GRACE if arguments.grace is None else arguments.grace
    job = plugin.amended("in_supervisor:launch", job)
    plan = replace(
        guarding(own, command, grace, arguments),
        restarts_as_a_run=True,
        launch=job,
        notes=[] if arguments.dir else [advice],
    )
    tier = check_fast_tier(folder.path, Needs(), arguments.local_dir)
    checks = [*check_all(folder.path, Needs()), tier]
    if submitted:
        return hand_over(plan, checks, arguments)

    def start(seat: Seat) -> int:
        path, shared = str(seat.folder.path), job.path * bool(seat.node)
        here = replace(job, path=path, supervisor=path, node=seat.node, shared=shared)
        return hand_over(
            replace(plan, folder=seat.folder, launch=here, seat=seat), checks, arguments
        )

    return in_a_seat(folder, command, start)


def _require_free(folder: RunFolder) -> None:
    if not folder.supervisor_lock.exists():
        folder.require_free_of_others()
    for each in launching.submitted_jobs(folder):
        if lock.is_held(each.supervisor_lock):
            raise RaykeepError(
                f"{folder.path} is in use by a job on a Ray cluster; `raykeep stop` ends it"
            )


def _options(arguments: Namespace, overrides: Sequence[str], folder: RunFolder) -> dict[str, Any]:
    """Return what the user has given for `raykeep.start`, checked."""
    options: dict[str, Any] = {}
    if overrides:
        steering = configs.build(Steering, configs.layers_of(overrides))
        given = {word.partition(".")[0] for word in overrides}
        options = {key: value for key, value in asdict(steering).items() if key in given}
        if (mirror := steering.snapshots.mirror) is not None:
            Address.of(mirror, folder.path)
            options["snapshots"]["mirror"] = mirror if "://" in mirror else _absolute(mirror)
    if arguments.budget is not None:
        parse_budget(arguments.budget)
    local_dir = arguments.local_dir and _absolute(arguments.local_dir)
    flags = {"allow_change": arguments.allow_change, "budget": arguments.budget}
    return options | {k: v for k, v in (flags | {"local_dir": local_dir}).items() if v}


def _absolute(path: str) -> str:
    """The command may change its directory."""
    return str(disk.local_path(path).absolute())


def _flags(arguments: Namespace, overrides: Sequence[str], folder: RunFolder) -> list[str]:
    """Return the words that give a submitted job's supervisor the same settings."""
    names = "grace", "restarts", "budget", "local_dir", "stall"
    pairs = [(name, getattr(arguments, name)) for name in names] + [("dir", folder.path)]
    pairs += [("restart_on", each) for each in arguments.restart_on or ()]
    pairs += [("alert", each) for each in arguments.alert]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in pairs if value is not None]
    flags += ["--allow-change"] * arguments.allow_change + ["--no-trace"] * (not arguments.trace)
    return [*flags, *overrides]


if __name__ == "__main__":  # on a cluster's head, with the submitted job's entrypoint
    from raykeep.cli.main import main

    its_flags = json.loads(os.environ[_SUBMITTED])[2]
    sys.exit(main(["launch", *its_flags, "--", "/bin/sh", "-c", sys.argv[1]]))
