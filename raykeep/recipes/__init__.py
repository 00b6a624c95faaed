"""Holds the training recipes, and offers their roles and data to a recipe of the user's own."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raykeep.recipes.config import RecipeConfig
    from raykeep.recipes.engines.samples import Samples
    from raykeep.recipes.grpo.task import Scorer, read_problems
    from raykeep.recipes.models.pretrained import Pretrained
    from raykeep.recipes.roles.clients import Learner, Rollouts
    from raykeep.recipes.roles.objective import group_advantages
    from raykeep.recipes.roles.schedule import learning_rate
    from raykeep.recipes.tasks.problems import Problem
    from raykeep.recipes.tasks.sampler import PromptSampler
    from raykeep.recipes.training import drop_long_prompts, start_run, training_steps

__all__ = [
    "Learner",
    "Pretrained",
    "Problem",
    "PromptSampler",
    "RecipeConfig",
    "Rollouts",
    "Samples",
    "Scorer",
    "drop_long_prompts",
    "group_advantages",
    "learning_rate",
    "read_problems",
    "start_run",
    "training_steps",
]

# Imported on first use: the command line and the supervisor do without torch.
_MODULES = {
    "Learner": "roles.clients",
    "Pretrained": "models.pretrained",
    "Problem": "tasks.problems",
    "PromptSampler": "tasks.sampler",
    "RecipeConfig": "config",
    "Rollouts": "roles.clients",
    "Samples": "engines.samples",
    "Scorer": "grpo.task",
    "drop_long_prompts": "training",
    "group_advantages": "roles.objective",
    "learning_rate": "roles.schedule",
    "read_problems": "grpo.task",
    "start_run": "training",
    "training_steps": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
