"""Runs one verl training at the highest level that it can have."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import ray
from omegaconf import OmegaConf, open_dict

import raykeep
from raykeep.integrations import cluster
from raykeep.integrations.verl import (
    base_models,
    own_checkpoints,
    patches,
    sizes,
    support,
    tracking,
)
from raykeep.launch.training import Training, warn
from raykeep.util.log import ignoring

SLOW_IMPORTS = (
    "verl.workers.engine_workers",
    "verl.experimental.agent_loop",
    "verl.experimental.reward_loop",
    "verl.trainer.ppo.v1",
    "raykeep.integrations.verl.worker",
)


class Job:
    """A trainer that is about to be built: in this process, or else in an actor."""

    def __init__(self, cls: Any, config: Any, as_given: Any, *, is_v1: bool, is_here: bool) -> None:
        """`as_given` is the config from before the runner has changed it."""
        self._cls = cls
        self._config = config
        self._as_given = as_given
        self._is_v1 = is_v1
        self._is_here = is_here

    @contextmanager
    def running(self, ray_init: dict[str, Any]) -> Iterator[None]:
        """Connect to Ray with the program's arguments, and surround the rest of its runner."""
        config, settings = self._config, support.settings(self._as_given)
        training = Training(settings)
        with open_dict(config):
            config.trainer.use_v1 = self._is_v1  # which a project's own runner does not read
        if training.scratch:
            _write_only_to(training.scratch, config)
        reasons = [*support.reasons_against_actors(config, self._cls, ray_init)]
        if not self._is_here:
            reasons.append("its trainer runs in an actor, where a stop cannot have it save")
        with patches.undone_afterwards():
            if reasons:
                run = training.with_checkpoints(reasons, support.SIZES)
                cls = self._cls if self._is_here else None
                with ignoring(ImportError):  # as this level needs no name of verl's
                    tracking.continue_in(run.path)
                with cluster.plain(ray_init), own_checkpoints.following(run, cls, config):
                    yield
            else:
                with self._with_actors(training, settings, ray_init):
                    yield
        training.finish()

    @contextmanager
    def _with_actors(
        self, training: Training, settings: dict[str, Any], ray_init: dict[str, Any]
    ) -> Iterator[None]:
        from raykeep.integrations.verl import actors
        from raykeep.integrations.verl.loop import Finished, Loop

        config = self._config
        base_models.require_outside(config, training.path)
        for note in support.notes(config, _version()):
            warn(note)
        if not training.has_kept_steps:
            own_checkpoints.go_on_from_the_last(training.checkpointed, config)
        trainer = f"verl's {self._cls.__name__} on FSDP"
        options = training.with_actors(trainer, support.CHANGEABLE, SLOW_IMPORTS)
        models, variable = base_models.identify(config, has_critic=support.uses_critic(config))
        hashes = support.reward_code(config) | models
        with raykeep.start(
            training.path,
            config=settings | hashes,
            defaults=hashes,
            record_only=support.SIZES,
            **options,
            ray_init=cluster.for_raykeep(ray_init, variable, nodes=config.trainer.nnodes),
            watch_plain_actors=True,
        ) as run:
            loop = Loop(run, config.trainer)
            loop.make_way_for_verls_saves()
            if not training.has_kept_steps:
                sizes.require_loadable(config.trainer)
            loop.take_over(self._cls, is_v1=self._is_v1)
            with actors.kept(config) as groups, ignoring(Finished):
                yield
            if loop.finish():
                _export(groups[0], run.path / "model", options["budget"])


def _version() -> str:
    with ignoring(PackageNotFoundError):  # it is a checkout on the path
        return version("verl")
    import verl

    return str(verl.__version__)


def _export(policy: Any, path: Path, budget: int | str) -> None:
    ray.get(policy.export.remote(path, budget=budget))
    what = "adapter" if (path / "adapter_config.json").exists() else "model"
    print(f"raykeep: the {what} is in {path}", file=sys.stderr)


def _write_only_to(folder: Path, config: Any) -> None:
    """Keep a drill away from the user's checkpoints, samples and trackers."""
    changes: dict[str, Any] = {"default_local_dir": os.fspath(folder / "checkpoints")}
    changes |= {"default_hdfs_dir": None, "del_local_ckpt_after_load": False}
    changes |= {"rollout_data_dir": None, "validation_data_dir": None, "logger": ["console"]}
    for key, value in changes.items():
        OmegaConf.update(config.trainer, key, value, merge=False, force_add=True)
