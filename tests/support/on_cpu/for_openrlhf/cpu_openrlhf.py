"""Makes OpenRLHF's runs repeatable on CPUs, and adds the point `driver` before each push."""

import pickle
import types

from cpu_hooks import after_import, before, point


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
