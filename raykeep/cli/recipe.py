"""A recipe is a package with `config.Config`, `needs.needs` and `loop.train`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from raykeep.errors import RaykeepError
from raykeep.job import config as configs
from raykeep.probe import readings
from raykeep.store.folder import RunFolder
from raykeep.supervisor.checks import Check, Needs, check_all

_RECIPES = ("grpo", "cure")


def read_config(name: str, overrides: Sequence[str]) -> Any:
    layers = configs.read_layers(configs.locate(name), overrides)
    named = [value for _, layer in layers for k, value in layer.items_ex(False) if k == "recipe"]
    recipe = named[-1] if named else _RECIPES[0]
    if recipe not in _RECIPES:
        raise RaykeepError(f"unknown recipe {recipe!r}; known: {', '.join(_RECIPES)}")
    return configs.build(import_module(f"raykeep.recipes.{recipe}.config").Config, layers)


def folder_of(config: Any) -> RunFolder:
    return RunFolder(Path(config.run_dir).expanduser().resolve())


def checks_for(config: Any) -> list[Check]:
    recipe = import_module(f"raykeep.recipes.{config.recipe}.needs")
    needs = Needs(**recipe.needs(config, on_gpus=bool(readings.gpus())))
    if os.environ.get("RAY_ADDRESS", "") not in ("", "local"):  # the actors may be elsewhere
        needs = replace(needs, processes=0, least_memory=0, memory=0)
    return check_all(folder_of(config).path, needs)
