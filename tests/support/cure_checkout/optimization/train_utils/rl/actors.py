"""The policy's ranks, and the group that creates and calls them."""

import asyncio
import os
import socket
import time

import ray
import torch
from cpu_hooks import point
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from torch.utils.data import DataLoader

OFFLOADED = "optim_states", "contiguous_grad_buffer", "hp_params"


class PolicyRayActorBase:
    def __init__(self, size, rank, address, port):
        assert os.environ["OF_THE_TRAINER"] == "1"
        with socket.create_server(("127.0.0.1", 0)) as server:
            self._master_addr = address or "127.0.0.1"
            self._master_port = port or server.getsockname()[1]
        os.environ.update(MASTER_ADDR=self._master_addr, MASTER_PORT=str(self._master_port))
        os.environ.update(WORLD_SIZE=str(size), RANK=str(rank), LOCAL_RANK="0")

    def get_master_addr_port(self):
        return self._master_addr, self._master_port

    def init_model_from_pretrained(self, strategy, pretrain):
        self.strategy, self.model = strategy, strategy.prepare(pretrain)

    def _set_pad_token_id(self, token):
        self.pad_token_id = token

    def empty_cache(self):
        pass

    def offload_to_cpu(self):
        kinds = [OffloadStateTypeEnum[name] for name in OFFLOADED]
        self.model.model.optimizer.offload_states(include=kinds, pin_memory=False)

    def backload_to_gpu(self):
        self.model.model.reload_states()

    def _log_probs(self, tokens):
        scores = self.model.model(tokens[None, :-1]).logits[0].float().log_softmax(-1)
        return scores.gather(-1, tokens[1:, None])[:, 0]

    def forward(self, tokens):
        self.model.eval()
        with torch.no_grad():
            return self._log_probs(tokens)

    def ppo_train(self, global_steps, buffer):
        for number, sample in enumerate(DataLoader(buffer, batch_size=None)):
            self.training_step(sample, number, len(buffer))
        torch.distributed.barrier()

    def training_step(self, sample, number, count):
        """Gradients add up over the pass. The noise shows the state of torch's generator."""
        if torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
            point("micro-batch")
        time.sleep(1)  # so that, as in a real job, it takes much longer than a copy of the state
        self.model.train()
        ratio = (self._log_probs(sample["tokens"]) - sample["log_probs"]).exp()
        self.model.model.backward(-(ratio * sample["reward"] * torch.rand(())).mean() / count)
        if number == count - 1:
            self.model.model.step()

    def save_model(self, tokenizer, iteration):
        args = self.strategy.args
        folder = os.path.join(args.save_path, args.optimized_model_name)
        self.strategy.save_model(self.model, tokenizer, folder)


PolicyRayActor = ray.remote(num_gpus=1)(PolicyRayActorBase)


class PPORayActorGroup:
    def __init__(self, size, ray_actor_type):
        self._size, self.ray_actor_type = size, ray_actor_type
        self._initiate_actors()

    def _initiate_actors(self):
        self._actor_handlers, master = [], (None, None)
        for rank in range(self._size):
            placed = self.ray_actor_type.options(num_cpus=0.2, num_gpus=1)
            self._actor_handlers.append(placed.remote(self._size, rank, *master))
            master = ray.get(self._actor_handlers[0].get_master_addr_port.remote())

    async def async_run_method(self, name, *args):
        calls = [getattr(rank, name).remote(*args) for rank in self._actor_handlers]
        return await asyncio.gather(*calls)

    async def async_ppo_train(self, global_steps, buffers):
        pairs = zip(self._actor_handlers, buffers, strict=True)
        return await asyncio.gather(*[e.ppo_train.remote(global_steps, its) for e, its in pairs])

    async def async_save_model(self, tokenizer, iteration):
        return await self.async_run_method("save_model", tokenizer, iteration)
