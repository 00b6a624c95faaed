"""Implements `raykeep guard`, which puts any command under a supervisor."""

import os
import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace

from raykeep.cli.alerts import observer_for
from raykeep.diagnose import causes
from raykeep.diagnose.jobs import WORTH_A_RETRY
from raykeep.errors import RaykeepError
from raykeep.store.folder import RunFolder
from raykeep.supervisor.config import ResumeConfig, Seat, SupervisorConfig
from raykeep.supervisor.frontend import supervise
from raykeep.supervisor.preflight import Check, Needs, check_all
from raykeep.supervisor.seats import in_a_seat
from raykeep.util import disk


def guard(arguments: Namespace) -> int:
    command = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not command:
        raise RaykeepError("guard needs a command: raykeep guard -- torchrun ...")
    name = arguments.dir or f"runs/guard-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    folder = RunFolder(disk.local_path(name).resolve())
    plan = guarding(folder, command, arguments.grace, arguments)
    checks = check_all(folder.path, Needs())

    def start(seat: Seat) -> int:
        notes = [] if arguments.detach else [f"raykeep: the output is kept in {seat.folder.log}"]
        return hand_over(
            replace(plan, folder=seat.folder, seat=seat, notes=notes), checks, arguments
        )

    return in_a_seat(folder, command, start)


def guarding(
    folder: RunFolder, command: Sequence[str], grace: float, arguments: Namespace
) -> SupervisorConfig:
    """Return the plan for a command of the user's, by the flags that `guard` and `launch` share."""
    return SupervisorConfig(
        folder,
        command,
        grace,
        arguments.restarts,
        arguments.trace,
        guard=True,
        resume=resume_config(arguments),
        stall=arguments.stall,
        restart_on=restart_on(arguments),
    )


def restart_on(arguments: Namespace) -> frozenset[str] | None:
    if not arguments.restart_on:
        return None
    if not arguments.restarts:
        raise RaykeepError("--restart-on is for restarts; add --restarts N")
    known = {cause: {cause} for cause in causes.ALL} | {"default": {*WORTH_A_RETRY}}
    known["all"] = {*causes.ALL}
    names = " ".join(arguments.restart_on).lower().replace(",", " ").replace("-", "_").split()
    if unknown := [name for name in names or [""] if name not in known]:
        raise RaykeepError(f"--restart-on: {unknown[0]!r} is none of {', '.join(known)}")
    return frozenset().union(*(known[name] for name in names))


def resume_config(arguments: Namespace) -> ResumeConfig | None:
    if arguments.checkpoints is None and arguments.resume_with is None:
        return None
    if arguments.checkpoints is None or arguments.resume_with is None:
        raise RaykeepError("--checkpoints and --resume-with go together")
    try:
        words = shlex.split(arguments.resume_with)
    except ValueError as error:
        raise RaykeepError(f"--resume-with: {error}") from error
    pattern = os.path.expanduser(arguments.checkpoints)
    if not any(wildcard in pattern for wildcard in "*?["):
        raise RaykeepError(
            f"--checkpoints takes a quoted pattern that matches each one, such as "
            f"'{os.path.join(pattern, 'checkpoint-*')}'"
        )
    return ResumeConfig(pattern, words if any("{}" in word for word in words) else [*words, "{}"])


def hand_over(plan: SupervisorConfig, checks: Sequence[Check], arguments: Namespace) -> int:
    """Start the supervisor with the checks' warnings, and return the exit status."""
    warnings = [f"warning: {check}" for check in checks if check.level != "ok"]
    observer = observer_for(plan.folder, arguments.alert)
    plan = replace(plan, notes=[*plan.notes, *warnings], start_observer=observer)
    code = supervise(plan, detach=arguments.detach)
    if arguments.detach:
        print(*warnings, sep="\n", end="\n" * bool(warnings), file=sys.stderr)
        path = shlex.quote(str((plan.seat.shared if plan.seat else plan.folder).path))
        print(f"Started. Watch it with: raykeep status --follow {path}")
    return code
