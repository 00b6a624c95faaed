"""Holds the training recipes, and offers their roles and data to a recipe of the user's own."""

from typing import TYPE_CHECKING, Any

from raykeep.stored_names import exported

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


def __getattr__(name: str) -> Any:
    """Import on first use, as the command line and the supervisor do without torch."""
    return exported(__name__, __all__, name)
