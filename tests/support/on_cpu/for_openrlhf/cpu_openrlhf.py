"""Makes OpenRLHF's runs repeatable on CPUs, and adds points.

Those are `driver` before each push, `checkpoint` in the middle of one of DeepSpeed's, and `crowded`
when a rank builds or trains a model beside an engine that should be asleep.
"""

import os
import pickle
import types
from pathlib import Path

from cpu_hooks import after_import, before, point


def holding_the_gpu(is_holding):
    path = Path(os.environ["ON_CPU_MARKS"], f"awake-{os.getpid()}")
    path.touch() if is_holding else path.unlink(missing_ok=True)


def _require_the_gpu(*_, **__):
    awake = Path(os.environ["ON_CPU_MARKS"]).glob("awake-*")
    if any(Path("/proc", each.name.removeprefix("awake-"), "exe").exists() for each in awake):
        point("crowded")


@after_import("deepspeed")
def _points_in_the_ranks(deepspeed):
    def in_a_checkpoint(engine, *_, **__):
        if engine.global_rank == engine.world_size - 1:
            point("checkpoint")

    before(deepspeed.DeepSpeedEngine, "_save_zero_checkpoint", in_a_checkpoint)
    for name in ("__init__", "backward"):
        before(deepspeed.DeepSpeedEngine, name, _require_the_gpu)


@after_import("openrlhf.utils.deepspeed.deepspeed")
def _average_on_the_cpu(module):
    average = module.DeepspeedStrategy.moving_average
    module.DeepspeedStrategy.moving_average = lambda *args: average(*args[:-1], "cpu")


@after_import("raykeep.actor.saving.copier")
def _training_is_dear(module):
    """A tiny model trains so quickly that a recovery would repeat it, and not load its result."""
    module.Copier._is_dear = lambda _, record: record.method == "fit"


def _from_handle(data, *_):
    return pickle.loads(data)


@after_import("openrlhf.trainer.ray.ppo_actor")
def _handles_by_value(_):
    """A CUDA IPC handle becomes a copy. Its reader sets the seventh argument."""
    import torch.multiprocessing.reductions as reductions

    reductions.reduce_tensor = lambda tensor: (_from_handle, (pickle.dumps(tensor), *[None] * 6))


@after_import("openrlhf.utils.deepspeed.deepspeed")
def _seed_the_prompts_order(module):
    """OpenRLHF's seed does not reach the process that shuffles the prompts."""
    import torch

    before(
        module.DeepspeedStrategy, "setup_dataloader", lambda s, *_, **__: torch.manual_seed(s.seed)
    )


@after_import("openrlhf.trainer.ppo_utils.samples_generator")
def _answers_in_order(module):
    """OpenRLHF trains on the answers in the order in which they come in."""
    import ray

    module.ray = types.SimpleNamespace(get=ray.get, wait=lambda refs, **_: (refs[:1], refs[1:]))


@after_import("openrlhf.trainer.ppo_trainer")
def _point_in_the_driver(module):
    before(module.BasePPOTrainer, "broadcast_to_vllm", lambda _: point("driver"))
