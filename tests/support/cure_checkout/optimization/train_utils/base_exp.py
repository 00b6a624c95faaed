"""Connects to Ray, builds the ranks and trains."""

import random
from functools import cached_property

import ray
from ray.runtime_env import RuntimeEnv
from transformers import AutoTokenizer

from train_utils.openrlhf_deepspeed import DeepspeedStrategy
from train_utils.rl import actors
from train_utils.rl.trainer import RayPPOTrainer


class BasePPOExp:
    def __init__(self, cfg):
        self.cfg = cfg

    @cached_property
    def trainer(self):
        tokenizer = AutoTokenizer.from_pretrained(self.cfg.pretrain)
        return RayPPOTrainer(self.cfg, DeepspeedStrategy(self.cfg), tokenizer)

    async def run(self):
        ray.init(runtime_env=RuntimeEnv(env_vars={"OF_THE_TRAINER": "1"}))
        # CURE sets no seed. Ray's start draws ports, more often in one run than in another.
        random.seed(0)
        await self.trainer.build_models(actors.PolicyRayActor)
        await self.trainer.train()
