"""Implements `raykeep verl`: hands the job to a supervisor, whose driver is this module too."""

import importlib.util
import pickle
import sys
from argparse import Namespace
from dataclasses import dataclass, field, replace
from pathlib import Path

from raykeep.checkpoint.staging import DEFAULT_BUDGET, parse_budget
from raykeep.cli import config as configs
from raykeep.cli.exiting import run_command
from raykeep.cli.guard import hand_over
from raykeep.cli.supervised import prepare_to_drive
from raykeep.errors import RaykeepError
from raykeep.mirror.address import Address
from raykeep.options import Divergence
from raykeep.recipes.config import Snapshots
from raykeep.store.folder import RunFolder
from raykeep.supervisor.config import SupervisorConfig
from raykeep.supervisor.preflight import Needs, check_all
from raykeep.supervisor.tier_check import check_fast_tier
from raykeep.util import disk


@dataclass(frozen=True)
class Steering:
    """The flags and overrides that are raykeep's, with a recipe's keys. verl never sees them."""

    snapshots: Snapshots = field(default_factory=Snapshots)
    divergence: Divergence = field(default_factory=Divergence)
    allow_change: bool = False
    budget: str = DEFAULT_BUDGET
    local_dir: str | None = None


def _split(arguments: Namespace) -> tuple[Steering, list[str]]:
    own = [word for word in arguments.words if word.startswith(("snapshots.", "divergence."))]
    layers = configs.layers_of([f"allow_change={arguments.allow_change}", *own])
    steering = configs.build(Steering, layers)
    if steering.divergence.rollbacks:
        raise RaykeepError(
            "divergence.rollbacks cannot skip one of verl's batches; when the run stops, use "
            "`raykeep rollback` and --allow-change"
        )
    parse_budget(arguments.budget)
    steering = replace(steering, budget=arguments.budget, local_dir=arguments.local_dir)
    return steering, [word for word in arguments.words if word not in own]


def verl(arguments: Namespace) -> int:
    if importlib.util.find_spec("verl") is None:
        raise RaykeepError(f"verl is not installed for {sys.executable}; install raykeep beside it")
    folder = RunFolder(disk.local_path(arguments.dir).resolve())
    with folder.writing():
        folder.require_free_of_others()
    steering, words = _split(arguments)
    if steering.snapshots.mirror is not None:
        Address.of(steering.snapshots.mirror, folder.path)
    command = [sys.executable, "-m", "raykeep.cli.verl", str(folder.path), *words]
    limits = arguments.grace, arguments.restarts, arguments.trace
    plan = SupervisorConfig(folder, command, *limits, guard=False, stdin=pickle.dumps(steering))
    tier = check_fast_tier(folder.path, Needs(), arguments.local_dir)
    return hand_over(plan, [*check_all(folder.path, Needs()), tier], arguments)


def _drive(folder: str, *overrides: str) -> int:
    from raykeep.integrations.verl import main

    prepare_to_drive(main.SLOW_IMPORTS)
    own = pickle.load(sys.stdin.buffer)
    mirror = {"mirror": own.snapshots.mirror, "adopt_mirror": own.snapshots.adopt_mirror}
    main.train(Path(folder), overrides, vars(own) | mirror)
    return 0


if __name__ == "__main__":
    sys.exit(run_command(lambda: _drive(*sys.argv[1:])))
