"""`raykeep run`: refuses what cannot work, and hands the rest to a supervisor."""

import pickle
import sys
from argparse import Namespace

from raykeep.cli import recipe
from raykeep.cli.guard import hand_over
from raykeep.errors import RaykeepError
from raykeep.job.claim import require_same_meaning
from raykeep.recipes.model_files import WEIGHTS_KEY
from raykeep.store.mark import finished_steps
from raykeep.supervisor.plan import Plan


def train(arguments: Namespace) -> int:
    config = recipe.read_config(arguments.config, arguments.overrides)
    folder = recipe.folder_of(config)
    try:
        folder.require_free_of_others()
    except OSError as error:
        raise folder.unwritable(error) from error
    info = folder.read_info()
    if info is not None and (done := finished_steps(folder)):
        # The driver compares the weights, as it may have to download them.
        weights = {key: value for key, value in info.config.items() if key == WEIGHTS_KEY}
        require_same_meaning(folder, info, config.meaning() | weights, config.defaults())
        if info.state == "finished" and done >= config.steps and (folder.path / "model").is_dir():
            print(f"{folder.path} has already finished {done} steps; nothing to train.")
            print(f"The model is in {folder.path / 'model'}. A larger `steps` goes on from there.")
            return 0
    checks = recipe.checks_for(config)
    if (problems := [str(c) for c in checks if c.level == "problem"]) and not arguments.force:
        raise RaykeepError(f"{'. '.join(problems)}. --force starts it anyway")
    plan = Plan(
        folder,
        [sys.executable, "-m", "raykeep.cli.driver"],
        arguments.grace,
        arguments.restarts,
        arguments.trace,
        guard=False,
        stdin=pickle.dumps(config),  # so that an edit of the file cannot change a restart
    )
    return hand_over(plan, checks, detach=arguments.detach)
