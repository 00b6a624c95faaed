"""Implements `raykeep run`: refuses what cannot work, and hands the rest to a supervisor."""

import json
import multiprocessing
import pickle
import sys
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from raykeep.cli import config as configs
from raykeep.cli import recipe
from raykeep.cli.guard import hand_over
from raykeep.errors import RaykeepError
from raykeep.history.settings import Settings
from raykeep.mirror.address import Address
from raykeep.recipes import registry
from raykeep.store.folder import RunFolder
from raykeep.store.mark import mark_to_show
from raykeep.store.mirror_state import read_mirror_state
from raykeep.store.states import RunState
from raykeep.supervisor.config import SupervisorConfig
from raykeep.supervisor.preflight import Check


class _Launch(NamedTuple):
    folder: RunFolder
    checks: list[Check]
    config: bytes  # for the driver, so that an edit of the file cannot change a restart


def train(arguments: Namespace) -> int:
    overrides = [*arguments.overrides, *["allow_change=true"] * arguments.allow_change]
    if arguments.local_dir is not None:
        overrides.append(
            f"checkpoint.local_dir={json.dumps(arguments.local_dir, ensure_ascii=False)}"
        )
    layers = configs.read_layers(configs.locate(arguments.config), overrides)
    prepare = partial(_prepare, layers, force=arguments.force)
    launch = _in_a_child(prepare) if registry.is_own(recipe.recipe_in(layers)) else prepare()
    if launch is None:
        return 0
    plan = SupervisorConfig(
        launch.folder,
        [sys.executable, "-m", "raykeep.cli.driver"],
        arguments.grace,
        arguments.restarts,
        arguments.trace,
        guard=False,
        stdin=launch.config,
    )
    return hand_over(plan, launch.checks, arguments)


def _in_a_child(prepare: Callable[[], _Launch | None]) -> _Launch | None:
    """Keep the user's imports out of this process, as their threads would take its signals."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(prepare).result()
        except BrokenProcessPool as error:
            raise RaykeepError("recipe: importing it crashed the process") from error


def _prepare(layers: configs.Layers, *, force: bool) -> _Launch | None:
    """Return what the supervisor needs, or None if there is nothing to train."""
    config = recipe.config_of(layers)
    folder = recipe.folder_of(config)
    with folder.writing():
        folder.require_free_of_others()
    info = folder.read_info()
    if info is not None and not folder.rollback.exists() and (mark := mark_to_show(folder)):
        stored = info.after_changes(mark.changes).config
        given = registry.settings_to_compare(config, stored)
        if settings := Settings.of(given, config.defaults(), config.changeable()):
            settings.require_allowed(folder.path, stored)
        is_done = info.state == RunState.FINISHED and mark.step >= config.steps
        if is_done and folder.model.is_dir() and not _lacks_an_upload(config, folder, mark.step):
            print(f"{folder.path} has already finished {mark.step} steps; nothing to train.")
            print(f"The model is in {folder.model}. A larger `steps` goes on from there.")
            return None
    checks = recipe.checks_for(config)
    if (problems := [str(c) for c in checks if c.level == "problem"]) and not force:
        raise RaykeepError(f"{'. '.join(problems)}. --force starts it anyway")
    return _Launch(folder, checks, pickle.dumps(config.recipe) + pickle.dumps(config))


def _lacks_an_upload(config: Any, folder: RunFolder, finished: int) -> bool:
    """Say whether a finished run has to be launched for its mirror's sake."""
    if config.snapshots.mirror is None:
        return False
    state, address = read_mirror_state(folder), Address.of(config.snapshots.mirror, folder.path)
    return state is None or (state.uri, state.step, state.error) != (address.shown, finished, None)
