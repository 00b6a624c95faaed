"""Finds a recipe by its name. This is all that the command line knows of the recipes."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

from raykeep import RaykeepError
from raykeep.recipes import user_code
from raykeep.recipes.config import RECIPE_KEY, REWARD_KEY, ROWS_KEY, SCORING_KEY, RecipeConfig
from raykeep.recipes.models.model_files import HASH_KEYS
from raykeep.recipes.needs import needs as needs  # for the command line


class _Recipe(NamedTuple):
    """Where its parts are. A loop imports torch, so only the driver imports it."""

    config: str
    train: str
    read: str


_RECIPES = {
    "grpo": _Recipe("grpo.config:GrpoConfig", "grpo.loop:train", "grpo.task:read_problems"),
    "cure": _Recipe("cure.config:CureConfig", "cure.loop:train", "cure.tasks:read_tasks"),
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


def _part(location: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{location}")


def is_own(name: object) -> bool:
    """Say whether it names a function of the user's, which is imported to learn its config."""
    return isinstance(name, str) and ":" in name


def config_class(name: object) -> type[RecipeConfig]:
    if is_own(name):
        return _own(str(name))[1]
    if not isinstance(name, str) or name not in _RECIPES:
        raise RaykeepError(
            f"unknown recipe {name!r}; known: {', '.join(_RECIPES)}, and your own as "
            "FILE.py:FUNCTION or MODULE:FUNCTION"
        )
    found: type[RecipeConfig] = _part(_RECIPES[name].config)
    return found


def _own(name: str) -> tuple[Callable[..., Any], type[RecipeConfig]]:
    """Return the user's function, and the class that its argument is annotated with."""
    where, _, attribute = name.rpartition(":")
    if user_code.is_file(where) and not Path(where).expanduser().is_file():
        raise RaykeepError(f"recipe: there is no file {where}")
    try:
        module = user_code.module_for_all_processes(where)
        function = user_code.function_in(module, where, attribute)
        signature, hints = inspect.signature(function), get_type_hints(function)
    except (Exception, SystemExit) as error:
        reason = user_code.described(error)
        raise RaykeepError(f"recipe: {name} cannot be loaded: {reason}") from error
    if not inspect.isfunction(function) or inspect.iscoroutinefunction(function):
        raise RaykeepError(f"recipe: {name} must be a plain function")
    try:
        (argument,) = signature.bind(None).arguments
    except TypeError as error:
        raise RaykeepError(f"recipe: {name} must take one argument, its config") from error
    schema = hints.get(argument, RecipeConfig)
    if not isinstance(schema, type) or not issubclass(schema, RecipeConfig):
        raise RaykeepError(f"recipe: the {argument} of {name} must be a RecipeConfig, not {schema}")
    if inspect.get_annotations(schema) and "__dataclass_fields__" not in vars(schema):
        raise RaykeepError(f"recipe: {schema.__name__} needs @dataclass(frozen=True)")
    return function, schema


def train(config: RecipeConfig) -> None:
    if not is_own(config.recipe):
        _part(_RECIPES[config.recipe].train)(config)
        return
    function, where = _own(config.recipe)[0], config.recipe.rpartition(":")[0]
    if user_code.is_file(where):  # Ray gives its workers the folder of the script
        sys.argv[0] = str(Path(where).expanduser().resolve())
    function(config)


def preview(config: RecipeConfig) -> tuple[list[tuple[str, str, str]], dict[str, Any] | None]:
    """Return the name, level and text of each check of the data, and its first problem."""
    from raykeep.recipes.preview import Preview

    if not is_own(config.recipe):
        return Preview(config, "problem").of(_part(_RECIPES[config.recipe].read))
    if config.data.path is None:
        return [], None
    # It may read its data in another way.
    return Preview(config, "warning").of(_part(_RECIPES[DEFAULT].read))


def settings_to_compare(config: RecipeConfig, stored: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the settings to hold against a run's `stored` ones before its driver starts.

    The hashes of the weights, the data and the code are taken as stored. The driver compares those,
    as it may have to download them; and everything, if it has called `raykeep.start` by itself.
    """
    if is_own(config.recipe) and RECIPE_KEY not in stored:
        return None
    hashes = *HASH_KEYS, ROWS_KEY, REWARD_KEY, RECIPE_KEY, SCORING_KEY
    return config.fixed_settings() | {key: v for key, v in stored.items() if key in hashes}
