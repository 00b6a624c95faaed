"""Finds a recipe by its name. This is all that the command line knows of the recipes."""

import pkgutil
from collections.abc import Mapping
from typing import Any, NamedTuple

from raykeep import RaykeepError
from raykeep.recipes.config import REWARD_KEY, ROWS_KEY, RecipeConfig
from raykeep.recipes.models.model_files import WEIGHTS_KEY
from raykeep.recipes.needs import needs

__all__ = ["DEFAULT", "SLOW_IMPORTS", "config_class", "needs", "settings_to_compare", "train"]


class _Recipe(NamedTuple):
    """Where its parts are. A loop imports torch, so only the driver imports it."""

    config: str
    train: str


_RECIPES = {
    "grpo": _Recipe("raykeep.recipes.grpo.config:GrpoConfig", "raykeep.recipes.grpo.loop:train"),
    "cure": _Recipe("raykeep.recipes.cure.config:CureConfig", "raykeep.recipes.cure.loop:train"),
}
DEFAULT = "grpo"
# These take seconds at each start of a recipe's actor, unless its worker is forked with them.
SLOW_IMPORTS = (
    "raykeep.recipes.roles.rollout",
    "transformers.modeling_utils",
    "transformers.generation.utils",
    "transformers.modeling_layers",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)


def config_class(name: object) -> type[RecipeConfig]:
    if not isinstance(name, str) or name not in _RECIPES:
        raise RaykeepError(f"unknown recipe {name!r}; known: {', '.join(_RECIPES)}")
    found: type[RecipeConfig] = pkgutil.resolve_name(_RECIPES[name].config)
    return found


def train(config: RecipeConfig) -> None:
    pkgutil.resolve_name(_RECIPES[config.recipe].train)(config)


def settings_to_compare(config: RecipeConfig, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings to hold against a run's `stored` ones before its driver starts.

    The hashes of the weights, the data and the rewards are taken as stored. The driver compares
    those, as it may have to download them.
    """
    hashes = WEIGHTS_KEY, ROWS_KEY, REWARD_KEY
    return config.fixed_settings() | {key: v for key, v in stored.items() if key in hashes}
