"""Drops the copy of the weights that `separate_async` keeps for a step, once that step is done.

verl holds it until the next step replaces it. It would be in every checkpoint, and as it is made
of each rank's shards, it would tie the run to its number of GPUs.
"""

from functools import wraps
from typing import Any

from omegaconf import OmegaConf


def drop_after_each_step() -> None:
    from verl.trainer.ppo.v1.trainer_base import PPOTrainer
    from verl.trainer.ppo.v1.trainer_separate_async import PPOTrainerSeparateAsync

    step, verls = PPOTrainer.step, PPOTrainerSeparateAsync._compute_old_log_prob

    @wraps(step)
    def step_and_drop(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        batch = step(trainer, *args, **kwargs)
        is_bypassed = OmegaConf.select(trainer.config, "algorithm.rollout_correction.bypass_mode")
        # A project's own method may use the copy for longer.
        if type(trainer)._compute_old_log_prob is verls and not is_bypassed:
            trainer.actor_rollout_wg.clear_cpu_model(0)
        return batch

    PPOTrainer.step = step_and_drop
