"""The actors and the step of a trainer in the shape of CURE's and OpenRLHF's, on CPUs.

It knows nothing of raykeep. The policy is under DeepSpeed ZeRO-3, and broadcasts its weights to an
inference engine through a process group that spans the two.
"""

import os
import socket
from datetime import timedelta
from typing import Any

import ray
import torch
import torch.distributed as dist
import transformers

ZERO = {
    "train_micro_batch_size_per_gpu": 4,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 100_000},
}
PROMPT_LENGTH, ANSWER_LENGTH, GOOD_TOKENS = 3, 6, 5


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def side_group(port: int, rank: int) -> Any:
    """A process group of two that is apart from the default one."""
    store = dist.TCPStore("127.0.0.1", port, 2, rank == 0, timedelta(minutes=5))
    return dist.ProcessGroupGloo(store, rank, 2)


def load(path: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(path).bfloat16()


class Policy:
    def __init__(self, size: int, rank: int, address: str | None, port: int | None) -> None:
        self.rank, self.master = rank, (address or "127.0.0.1", port or free_port())
        os.environ.update(MASTER_ADDR=self.master[0], MASTER_PORT=str(self.master[1]))
        os.environ.update(WORLD_SIZE=str(size), RANK=str(rank), LOCAL_RANK="0")
        os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")

    def get_master_addr_port(self) -> tuple[str, int]:
        return self.master

    def init_model_from_pretrained(self, path: str) -> None:
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it needs a compiler
        deepspeed.init_distributed("gloo")
        model = load(path)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        self.model, self.optimizer, _, _ = deepspeed.initialize(
            model=model, optimizer=optimizer, config=ZERO
        )

    def init_engine_group(self, engine: Any) -> None:
        if self.rank == 0:
            joined = engine.init_process_group.remote(port := free_port())
            self.update_group = side_group(port, 0)
            ray.get(joined)

    def log_probs(self, tokens: torch.Tensor) -> torch.Tensor:
        scores = self.model(tokens[:, :-1]).logits.float().log_softmax(-1)
        return scores.gather(-1, tokens[:, 1:, None])[:, PROMPT_LENGTH - 1 :, 0]

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            return self.log_probs(tokens)

    def ppo_train(self, tokens: torch.Tensor, old: torch.Tensor, advantages: torch.Tensor) -> None:
        ratio, advantages = (self.log_probs(tokens) - old).exp(), advantages[:, None]
        self.model.backward(-(ratio * advantages).min(ratio.clamp(0.8, 1.2) * advantages).mean())
        self.model.step()

    def broadcast_to_engine(self, engine: Any) -> None:
        import deepspeed

        for name, parameter in self.model.module.named_parameters():
            with deepspeed.zero.GatheredParameters([parameter]):
                if self.rank == 0:
                    updated = engine.update_weight.remote(name)
                    self.update_group.broadcast(parameter.data, 0).wait()
                    ray.get(updated)

    def save_model(self, path: str) -> None:
        """Gather the whole model, which is what exhausts the host's memory at 7B."""
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(self.model.parameters())):
            if self.rank == 0:
                self.model.module.save_pretrained(path)


class Engine:
    def __init__(self, path: str) -> None:
        self.model = load(path)

    async def init_process_group(self, port: int) -> None:
        self.update_group = side_group(port, 1)

    async def update_weight(self, name: str) -> None:
        self.update_group.broadcast(self.model.get_parameter(name).data, 0).wait()

    async def generate(self, seed: int) -> torch.Tensor:
        draw = torch.Generator().manual_seed(seed)
        tokens = torch.randint(GOOD_TOKENS, (1, PROMPT_LENGTH), generator=draw).repeat(8, 1)
        with torch.no_grad():
            for _ in range(ANSWER_LENGTH):
                odds = self.model(tokens).logits[:, -1].float().softmax(-1)
                tokens = torch.cat([tokens, odds.multinomial(1, generator=draw)], dim=1)
        return tokens


def build(ranks: list[Any], engine: Any, model: str) -> None:
    ray.get([rank.init_model_from_pretrained.remote(model) for rank in ranks])
    ray.get([rank.init_engine_group.remote(engine) for rank in ranks])


def train_step(ranks: list[Any], engine: Any, step: int) -> float:
    """Train on one group of answers, and return their mean reward."""
    tokens = ray.get(engine.generate.remote(step))
    rewards = (tokens[:, PROMPT_LENGTH:] < GOOD_TOKENS).float().mean(dim=1)
    advantages = (rewards - rewards.mean()).chunk(len(ranks))
    parts = list(zip(ranks, tokens.chunk(len(ranks)), advantages, strict=True))
    updates = [r.ppo_train.remote(part, r.forward.remote(part), gain) for r, part, gain in parts]
    ray.get(updates)
    ray.get([rank.broadcast_to_engine.remote(engine) for rank in ranks])
    return rewards.mean().item()
