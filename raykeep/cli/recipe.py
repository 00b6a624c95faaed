"""Reads a recipe's config, and checks this machine against what it needs."""

import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from raykeep.cli import config as configs
from raykeep.mirror.address import Address
from raykeep.recipes import registry
from raykeep.store.folder import RunFolder
from raykeep.supervisor.gpu_checks import check_gpus, read_gpus
from raykeep.supervisor.preflight import Check, Needs, check_all
from raykeep.supervisor.tier_check import check_fast_tier
from raykeep.util import disk


def read_config(name: str, overrides: Sequence[str]) -> Any:
    return config_of(configs.read_layers(configs.locate(name), overrides))


def recipe_in(layers: configs.Layers) -> object:
    named = [value for _, layer in layers for k, value in layer.items_ex(False) if k == "recipe"]
    return named[-1] if named else registry.DEFAULT


def config_of(layers: configs.Layers) -> Any:
    with redirect_stdout(sys.stderr):  # what the user's own file prints must not spoil --json
        return configs.build(registry.config_class(recipe_in(layers)), layers)


def folder_of(config: Any) -> RunFolder:
    return RunFolder(disk.local_path(config.run_dir).resolve())


def checks_for(config: Any) -> list[Check]:
    if config.snapshots.mirror is not None:
        Address.of(config.snapshots.mirror, folder_of(config).path)
    gpus = read_gpus()
    needs = Needs(**registry.needs(config, gpus=len(gpus)))
    if os.environ.get("RAY_ADDRESS", "") not in ("", "local"):  # the actors may be elsewhere
        needs = Needs(
            least_disk=needs.least_disk, disk=needs.disk, kept_snapshots=needs.kept_snapshots
        )
    path = folder_of(config).path
    tier = check_fast_tier(path, needs, config.checkpoint.local_dir)
    return [*check_all(path, needs), tier, *check_gpus(gpus, needs)]
