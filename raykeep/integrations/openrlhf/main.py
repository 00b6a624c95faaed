"""Runs one OpenRLHF training at the highest level that it can have."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ray
import torch

import raykeep
from raykeep.integrations import cluster
from raykeep.integrations.openrlhf import actors, prompts, restarts, support
from raykeep.integrations.openrlhf.checkpoints import Checkpoints
from raykeep.integrations.openrlhf.loop import Loop
from raykeep.integrations.openrlhf.tracking import Trackers
from raykeep.integrations.patching import wrap
from raykeep.launch.training import Training, ending_plainly, the_launch, warn

SLOW_IMPORTS = "openrlhf.trainer.ray.ppo_actor", "openrlhf.trainer.ray.ppo_critic"
Start = Callable[[dict[str, Any]], None]  # which takes the arguments of `ray.init`


@contextmanager
def running(args: Any) -> Iterator[None]:
    """Surround OpenRLHF's `train(args)`."""
    if why := support.why_not_at_all(args):
        warn(f"OpenRLHF runs as it was given, and a restart begins it again, as {why}")
        yield
        return
    with ending_plainly():
        hashes, variable = support.hashes(args)
        training = Training(support.settings(args) | hashes)
        _choose_the_folders(args, training.scratch)
        for note in support.notes(args):
            warn(note)
        reasons = [*support.reasons_against_actors(args)]
        if not reasons and training.checkpointed.checkpoint is not None:
            reasons.append("it has begun at the level Checkpoints")
        with ExitStack() as stack:
            stack.enter_context(prompts.hashing())
            if reasons:
                start = _with_checkpoints(training, args, hashes, reasons, stack)
            else:
                start = _with_actors(training, args, hashes, variable, stack)
            _at_ray_init(start, stack)
            yield
        training.finish()


def _choose_the_folders(args: Any, scratch: Path | None) -> None:
    """Give the ranks the folders that the driver sees, and keep a drill away from the user's."""
    if scratch is not None:
        args.ckpt.path, args.ckpt.output_dir = scratch / "checkpoints", scratch / "model"
        args.logger.wandb.key = args.logger.tensorboard_dir = None
        torch.manual_seed(args.train.seed)  # so that its runs shuffle the prompts alike
    args.ckpt.path = os.path.abspath(args.ckpt.path)
    args.ckpt.output_dir = os.path.abspath(args.ckpt.output_dir)


def _at_ray_init(start: Start, stack: ExitStack) -> None:
    def init(_: Any, address: str | None = None, **given: Any) -> None:
        patch.close()
        start(given | ({"address": address} if address else {}))

    if ray.is_initialized():
        start({})
    else:
        patch = stack.enter_context(wrap(ray, "init", init))


def _with_actors(
    training: Training,
    args: Any,
    hashes: dict[str, str],
    variable: dict[str, str],
    stack: ExitStack,
) -> Start:
    settings = support.settings(args)
    options = training.with_actors("OpenRLHF's PPOTrainer", support.CHANGEABLE, SLOW_IMPORTS)
    checkpoints = Checkpoints(args, training.checkpointed.id)

    def start(ray_init: dict[str, Any]) -> None:
        starting = raykeep.start(
            training.path,
            config=settings | hashes,
            defaults=hashes,
            record_only=support.SIZES,
            **options,
            ray_init=cluster.for_raykeep(ray_init, variable, nodes=args.actor.num_nodes),
        )
        run = stack.enter_context(starting)
        checkpoints.begin_after(run.step or None)
        trackers = Trackers(args, run.path)
        take_over = partial(Loop, run, checkpoints, trackers)
        stack.enter_context(actors.with_the_trainer_here(trackers, take_over))
        stack.enter_context(actors.kept(args, options["budget"]))

    return start


def _with_checkpoints(
    training: Training, args: Any, hashes: dict[str, str], reasons: list[str], stack: ExitStack
) -> Start:
    options = the_launch().options
    free = *support.SIZES, *(key for key in hashes if key not in training.record.config)
    if options.get("allow_change") and training.checkpointed.checkpoint is not None:
        training.require_the_same([*support.changeable_with_checkpoints(args), *free])
    run = training.with_checkpoints(reasons, free)
    checkpoints = Checkpoints(args, run.id)
    args.ds.use_universal_ckpt &= run.checkpoint is None  # its own are of the usual kind

    def start(ray_init: dict[str, Any]) -> None:
        trackers = Trackers(args, run.path)
        steps = restarts.Steps(run, checkpoints, trackers, options.get("budget"))
        stack.enter_context(cluster.plain(ray_init))
        stack.enter_context(prompts.hashing_in_the_generator(steps.on_generator))
        stack.enter_context(actors.with_the_trainer_here(trackers, steps.take_over))
        stack.enter_context(steps.running())

    return start
