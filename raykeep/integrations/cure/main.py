"""Runs one of CURE's trainings at the highest level that it can have."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray

import raykeep
from raykeep.integrations import base_models, cluster, patching, ray_groups
from raykeep.integrations.cure import EXAMPLE, KEPT, NAME, parts, patches, rank
from raykeep.integrations.cure.passes import DataFiles, Passes
from raykeep.launch.series import Series
from raykeep.launch.training import ending_plainly

SLOW_IMPORTS = "deepspeed", "peft", "transformers.trainer", "raykeep.integrations.cure.rank"
_ADVICE = (
    f"An outer loop that has begun again would so undo its own work: {EXAMPLE}. "
    "To train from that other model on purpose, give --dir a new folder"
)


@contextmanager
def running(experiment: Any) -> Iterator[None]:
    """Surround the experiment's `run`, which connects to Ray, builds the ranks and trains."""
    config = getattr(experiment, "cfg", None)
    with ending_plainly():
        series = Series(NAME, _ADVICE)
        if reasons := [*_reasons_against_actors(config)]:
            series.with_restarts(reasons)
            yield
        else:
            with _with_actors(series, experiment):
                yield
        series.finish()


def _reasons_against_actors(config: Any) -> Iterator[str]:
    if names := patches.missing(config):
        yield f"this CURE lacks {', '.join(names)}"
    if ray.is_initialized():
        yield "the program has connected to Ray before its experiment's `run`"


@contextmanager
def _with_actors(series: Series, experiment: Any) -> Iterator[None]:
    config, group = experiment.cfg, patching.find(patches.GROUP)
    if series.scratch:
        config.save_path = config.ckpt_path = config.tensorboard_log_dir = str(series.scratch)
    options = series.with_actors(KEPT, (), SLOW_IMPORTS)
    if options["mirror"] is not None:
        raise raykeep.RaykeepError(
            "snapshots.mirror does not work with CURE, whose data and model it would not hold"
        )
    data, output = DataFiles(config), os.path.join(config.save_path, config.optimized_model_name)
    model, variable = base_models.identify({"pretrain": config.pretrain}, asks_the_hub=True)
    settings = series.begin(_settings(config) | data.hashes, model, Path(output))
    if Path(config.pretrain).resolve() == Path(output).resolve():
        variable = {}  # a rank may start after the save, and then loads its state over that model
    saves = rank.Saves(output, str(series.draft), options["budget"])

    def start(_: Callable[..., Any], address: str | None = None, **given: Any) -> None:
        connecting.close()
        ray_init = cluster.for_raykeep({"address": address, **given}, variable, nodes=1)
        run = raykeep.start(series.path, config=settings, **options, ray_init=ray_init)
        passes = Passes(stack.enter_context(run), series, data)
        stack.enter_context(passes.following(patching.find(patches.TRAINER), group))

    with ExitStack() as stack:
        connecting = stack.enter_context(patching.wrap(ray, "init", start))
        stack.enter_context(ray_groups.keep_groups(group, lambda cls: rank.kept(cls, saves)))
        stack.enter_context(parts.splitting(group))
        yield


def _settings(config: Any) -> dict[str, Any]:
    plain = bool | int | float | str | None
    return {
        key: each if isinstance(each, plain) else str(each) for key, each in vars(config).items()
    }
