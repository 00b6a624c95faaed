"""Implements `raykeep run`: refuses what cannot work, and hands the rest to a supervisor."""

import pickle
import sys
from argparse import Namespace

from raykeep.cli import recipe
from raykeep.cli.guard import hand_over
from raykeep.driver.claim import require_same_config
from raykeep.errors import RaykeepError
from raykeep.recipes import registry
from raykeep.store.mark import finished_steps
from raykeep.store.states import RunState
from raykeep.supervisor.config import SupervisorConfig


def train(arguments: Namespace) -> int:
    config = recipe.read_config(arguments.config, arguments.overrides)
    folder = recipe.folder_of(config)
    try:
        folder.require_free_of_others()
    except OSError as error:
        raise folder.unwritable(error) from error
    info = folder.read_info()
    if info is not None and (done := finished_steps(folder)):
        settings = registry.settings_to_compare(config, info.config)
        require_same_config(folder, info, settings, config.defaults())
        if (
            info.state == RunState.FINISHED
            and done >= config.steps
            and (folder.path / "model").is_dir()
        ):
            print(f"{folder.path} has already finished {done} steps; nothing to train.")
            print(f"The model is in {folder.path / 'model'}. A larger `steps` goes on from there.")
            return 0
    checks = recipe.checks_for(config)
    if (problems := [str(c) for c in checks if c.level == "problem"]) and not arguments.force:
        raise RaykeepError(f"{'. '.join(problems)}. --force starts it anyway")
    plan = SupervisorConfig(
        folder,
        [sys.executable, "-m", "raykeep.cli.driver"],
        arguments.grace,
        arguments.restarts,
        arguments.trace,
        guard=False,
        stdin=pickle.dumps(config),  # so that an edit of the file cannot change a restart
    )
    return hand_over(plan, checks, detach=arguments.detach)
