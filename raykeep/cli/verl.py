"""Implements `raykeep verl`: hands the job to a supervisor, whose driver is this module too."""

import importlib.util
import sys
from argparse import Namespace
from pathlib import Path

from raykeep import disk
from raykeep.cli.guard import hand_over
from raykeep.cli.main import run_command
from raykeep.cli.supervised import prepare_to_drive
from raykeep.errors import RaykeepError
from raykeep.store.folder import RunFolder
from raykeep.supervisor.config import SupervisorConfig
from raykeep.supervisor.preflight import Needs, check_all


def verl(arguments: Namespace) -> int:
    if importlib.util.find_spec("verl") is None:
        raise RaykeepError(f"verl is not installed for {sys.executable}; install raykeep beside it")
    folder = RunFolder(disk.local_path(arguments.dir).resolve())
    try:
        folder.require_free_of_others()
    except OSError as error:
        raise folder.unwritable(error) from error
    command = [sys.executable, "-m", "raykeep.cli.verl", str(folder.path), *arguments.words]
    limits = arguments.grace, arguments.restarts, arguments.trace
    plan = SupervisorConfig(folder, command, *limits, guard=False)
    return hand_over(plan, check_all(folder.path, Needs()), detach=arguments.detach)


def _drive(folder: str, *overrides: str) -> int:
    from raykeep.integrations.verl import main

    prepare_to_drive(main.SLOW_IMPORTS)
    main.train(Path(folder), overrides)
    return 0


if __name__ == "__main__":
    sys.exit(run_command(lambda: _drive(*sys.argv[1:])))
