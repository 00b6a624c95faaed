"""Runs `verl.trainer.main_ppo`, with its driver in this process and its actors kept."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import ray

import raykeep
from raykeep.integrations.verl import actors, base_models, support
from raykeep.integrations.verl.loop import Finished, Loop
from raykeep.util.log import ignoring

SLOW_IMPORTS = (
    "verl.workers.engine_workers",
    "verl.experimental.agent_loop",
    "verl.experimental.reward_loop",
    "verl.trainer.ppo.v1",
    "raykeep.integrations.verl.worker",
)


def train(folder: Path, overrides: Sequence[str], options: Mapping[str, Any]) -> None:
    """`options` are for `raykeep.start`."""
    from verl.trainer import main_ppo

    run_ppo, errors = main_ppo.run_ppo, []

    def run_kept(config: Any, task_runner_class: Any) -> None:
        try:
            _Job(folder, config, task_runner_class.__ray_actor_class__, options).run(run_ppo)
        except raykeep.RaykeepError as error:  # which Hydra would bury in a traceback
            errors.append(error)

    main_ppo.run_ppo = run_kept
    sys.argv[1:] = overrides
    main_ppo.main()
    if errors:
        raise errors[0]


class _Job:
    """verl's `run_ppo` prepares Ray's settings, and this takes the place of Ray and its actor."""

    _run: raykeep.Run

    def __init__(self, folder: Path, config: Any, runner: type, options: Mapping[str, Any]) -> None:
        self._options = dict(options)
        self._folder = folder
        self._config = config
        self._runner = runner
        self._stack = ExitStack()

    def run(self, run_ppo: Any) -> None:
        from verl.trainer import main_ppo

        support.require_supported(self._config)
        base_models.require_outside(self._config, self._folder)
        for note in support.notes(self._config, version("verl")):
            print(f"raykeep: warning: {note}", file=sys.stderr)
        runner = SimpleNamespace(run=SimpleNamespace(remote=self._drive))
        stand_in: Any = SimpleNamespace(remote=lambda: runner, options=lambda **_: stand_in)
        in_rays_place = SimpleNamespace(**vars(ray) | {"init": self._start})
        with self._stack, patch.object(main_ppo, "ray", in_rays_place):
            run_ppo(self._config, stand_in)

    def _start(self, **ray_init: Any) -> None:
        environment = {k: v for k, v in ray_init.pop("runtime_env").items() if v is not None}
        has_critic = support.uses_critic(self._config)
        models, variable = base_models.identify(self._config, has_critic=has_critic)
        environment["env_vars"] |= variable
        os.environ.update(environment["env_vars"])  # as verl's driver would have had them
        address = ray_init.get("address") or os.environ.get("RAY_ADDRESS")
        if not address and self._config.trainer.nnodes > 1:
            address = ray_init["address"] = "auto"
        if address in (None, "", "local"):  # whose workers inherit them
            del environment["env_vars"]
        hashes = support.reward_code(self._config) | models
        started = raykeep.start(
            self._folder,
            config=support.settings(self._config) | hashes,
            defaults=hashes,
            allow_change=support.CHANGEABLE if self._options.pop("allow_change") else (),
            **self._options,
            ray_init=ray_init | ({"runtime_env": environment} if environment else {}),
            watch_plain_actors=True,
        )
        self._run = self._stack.enter_context(started)

    def _drive(self, config: Any) -> Any:
        is_v1, loop = config.trainer.use_v1, Loop(self._run, config.trainer)
        loop.make_way_for_verls_saves()
        loop.take_over(_trainer_class(is_v1=is_v1), is_v1=is_v1)
        with actors.kept(config) as groups, ignoring(Finished):
            self._runner().run(config)
        if loop.finish():
            self._export(groups[0])
        return ray.put(None)

    def _export(self, policy: Any) -> None:
        path = self._run.path / "model"
        ray.get(policy.export.remote(path, budget=self._options["budget"]))
        what = "adapter" if (path / "adapter_config.json").exists() else "model"
        print(f"raykeep: the {what} is in {path}", file=sys.stderr)


def _trainer_class(*, is_v1: bool) -> Any:
    if is_v1:
        from verl.trainer.ppo.v1.trainer_base import PPOTrainer

        return PPOTrainer
    from verl.trainer.ppo.ray_trainer import RayPPOTrainer

    return RayPPOTrainer
