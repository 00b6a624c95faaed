"""Takes one pass over each data file, and then saves the model."""

import asyncio
import json
import random
from pathlib import Path

import torch
from cpu_hooks import point

from train_utils.rl.actors import PPORayActorGroup


class RayPPOTrainer:
    def __init__(self, cfg, strategy, tokenizer):
        self.cfg, self.strategy, self.tokenizer = cfg, strategy, tokenizer
        self.replay_buffer = []
        self.scale = 1.0  # which passes change, as they may in an edited CURE

    async def build_models(self, actor_class):
        policy = self.policy_model = PPORayActorGroup(self.cfg.total_num_nodes, actor_class)
        await policy.async_run_method(
            "init_model_from_pretrained", self.strategy, self.cfg.pretrain
        )
        await policy.async_run_method("_set_pad_token_id", 0)
        await policy.async_run_method("offload_to_cpu")

    async def train(self):
        cfg, size = self.cfg, self.cfg.total_num_nodes
        for name in (
            [cfg.rl_code_data, cfg.rl_case_data] if cfg.separate_training else [cfg.rl_data]
        ):
            await self.make_experience(json.loads(Path(name).read_text()))
            random.shuffle(self.replay_buffer)
            await self.policy_model.async_run_method("backload_to_gpu")
            await self.ppo_local_train_policy([self.replay_buffer[n::size] for n in range(size)], 1)
            await self.policy_model.async_run_method("offload_to_cpu")
            self.replay_buffer.clear()
        await self.policy_model.async_save_model(self.tokenizer, 1)
        point("saved")

    async def make_experience(self, rl_data):
        ranks = self.policy_model._actor_handlers
        texts = [f"{row['prompt']} {row['response']}" for row in rl_data]
        tokens = [
            *map(torch.tensor, self.tokenizer(texts, truncation=True, max_length=99).input_ids)
        ]
        calls = [ranks[n % len(ranks)].forward.remote(each) for n, each in enumerate(tokens)]
        for row, its, log_probs in zip(rl_data, tokens, await asyncio.gather(*calls), strict=True):
            reward = row["reward"] * self.scale
            self.replay_buffer.append({"tokens": its, "log_probs": log_probs, "reward": reward})
        self.scale /= 4
        point("driver")

    async def ppo_local_train_policy(self, buffers, global_steps):
        await self.policy_model.async_ppo_train(global_steps, buffers)
        await self.policy_model.async_run_method("empty_cache")
