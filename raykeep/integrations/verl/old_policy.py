"""Drops the copy of the weights that `separate_async` keeps for a step, once that step is done.

verl holds it until the next step replaces it. It would be in every checkpoint, and as it is made
of each rank's shards, it would tie the run to its number of GPUs.
"""

from functools import wraps
from typing import Any

from omegaconf import OmegaConf


def drop_after_each_step(config: Any) -> None:
    is_separate = config.trainer.use_v1 and config.trainer.v1.trainer_mode == "separate_async"
    if not is_separate or OmegaConf.select(config, "algorithm.rollout_correction.bypass_mode"):
        return
    from verl.trainer.ppo.v1.trainer_base import PPOTrainer

    step = PPOTrainer.step

    @wraps(step)
    def step_and_drop(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        batch = step(trainer, *args, **kwargs)
        trainer.actor_rollout_wg.clear_cpu_model(0)
        return batch

    PPOTrainer.step = step_and_drop
