"""A rollout for verl on transformers, in the shape of its vLLM one, on `pretend_gpu.py`.

The engine starts with no weights under a dummy `load_format`, forgets them in its sleep unless it
has an adapter, and pauses and aborts as verl's does. In the folder that FAULTS names, each push
adds its step and checksum to the file `pushes`, and each request its step and prompt to `prompts`.
"""

import asyncio
import functools
import os
import zlib
from unittest import mock

import ray
import torch
import torch.distributed as dist
import transformers
from verl.workers.rollout import base, replica

from tests.support import pretend_gpu
from tests.support.faults import Faults
from tests.support.pretend_gpu import this_process as gpu

faults = Faults(os.environ["FAULTS"])
TOKEN_SECONDS = float(os.environ.get("TOKEN_SECONDS", 0))


class Server:
    def __init__(self, name, config, path, gpus, *, has_lora):
        self.config, self.path, self.has_lora = config, path, has_lora
        self.faults = faults.of(name)
        self.global_steps, self.adapter = None, {}
        self.requests, self.aborted = set(), set()
        self.is_open, self.rejects = asyncio.Event(), False
        self.is_open.set()
        gpu.gpus = gpus

    def _trip(self, point):
        """A point of any server, or with `faults.of(name)` of this one."""
        faults.trip(point)
        self.faults.trip(point)

    def _require(self, condition, text):
        if not condition:
            gpu.broken(RuntimeError(text))

    def _forget_the_weights(self):
        for each in self.model.parameters():
            each.data.fill_(torch.nan)

    async def launch_server(self):
        gpu.start_an_engine()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(self.path).eval()
        if "dummy" in self.config.load_format:
            self._forget_the_weights()

    def get_server_address(self):
        return str(self.faults.folder.name)

    async def wait_for_requests_to_drain(self):
        while self.requests:
            await asyncio.sleep(0.01)

    async def sleep(self):
        self._require(not self.requests, "the engine was put to sleep amid requests")
        gpu.hold("to sleep", weights=0, kv_cache=0)
        if not self.has_lora:
            self._forget_the_weights()

    async def wake_up(self, tags):
        sizes = {"weights": pretend_gpu.WEIGHTS, "kv_cache": pretend_gpu.KV_CACHE}
        gpu.hold("to wake up", **{tag: sizes[tag] for tag in tags})

    async def release_kv_cache(self):
        await self.sleep()
        await self.wake_up(["weights"])

    async def resume_kv_cache(self):
        await self.wake_up(["kv_cache"])

    async def abort_all_requests(self, reject_request=False):
        self.is_open.clear()
        self.rejects, self.aborted = reject_request, set(self.requests)
        await self.wait_for_requests_to_drain()
        return {"aborted_count": len(self.aborted), "request_ids": []}

    async def resume_generation(self):
        self.rejects = False
        self.is_open.set()

    async def load(self, weights, step, lora):
        self._require(gpu.held["weights"], "weights were pushed to an engine that sleeps")
        self._require(not gpu.held["kv_cache"], "weights were pushed beside the KV cache")
        self._trip(f"load-{step}")
        if lora:
            self.adapter = self._differences(weights, lora["lora_alpha"] / lora["r"])
        else:
            named = {name.replace(".base_layer", ""): each for name, each in weights.items()}
            self.model.load_state_dict(named, strict=False)
        if lora is not False:  # which stands for an adapter's base
            self.global_steps = step
            checksum = zlib.crc32(b"".join(v.float().numpy().tobytes() for v in weights.values()))
            faults.note("pushes", step, f"{checksum:08x}")

    def _differences(self, weights, scale):
        named = {name.removeprefix("base_model.model."): each for name, each in weights.items()}
        return {
            name.replace(".lora_A", ""): scale * named[name.replace("_A", "_B")].float() @ a.float()
            for name, a in named.items()
            if ".lora_A" in name
        }

    def _next_scores(self, ids):
        self._require(gpu.held["kv_cache"], "a request met an engine that sleeps")
        merged = {n: self.model.get_parameter(n) + each for n, each in self.adapter.items()}
        with torch.no_grad():
            output = torch.func.functional_call(self.model, merged, torch.tensor([ids]))
        scores = output.logits[0, -1].float().log_softmax(-1)
        self._require(not scores.isnan().any(), "a request met an engine with no weights")
        return scores

    async def generate(self, request_id, prompt_ids, sampling_params, **_):
        while not (self.is_open.is_set() or self.rejects):
            await self.is_open.wait()
        ids, log_probs, request = list(prompt_ids), [], object()
        wanted = sampling_params.get("max_tokens", self.config.response_length)
        if not self.rejects:
            self._trip(f"generate-{self.global_steps}")
            for step in range(self.global_steps + 1):  # an asynchronous step may generate nothing
                self._trip(f"generate-since-{step}")
            if sampling_params["temperature"] == 0:
                self._trip(f"validate-{self.global_steps}")
            faults.note("prompts", self.global_steps, *prompt_ids)
            seed = zlib.crc32(repr((prompt_ids, request_id, self.global_steps)).encode())
            draw = torch.Generator().manual_seed(seed)
            self.requests.add(request)
            try:
                while len(log_probs) < wanted and request not in self.aborted:
                    scores = self._next_scores(ids)
                    ids.append(int(torch.multinomial(scores.exp(), 1, generator=draw)))
                    log_probs.append(float(scores[ids[-1]]))
                    if ids[-1] in sampling_params.get("stop_token_ids", ()):
                        wanted = len(log_probs)
                    await asyncio.sleep(TOKEN_SECONDS)
            finally:
                self.requests.remove(request)
        return replica.TokenOutput(
            token_ids=ids[len(prompt_ids) :],
            log_probs=log_probs,
            stop_reason="completed" if len(log_probs) == wanted else "aborted",
            extra_fields={"global_steps": self.global_steps},
        )


class Replica(replica.RolloutReplica):
    async def launch_servers(self):
        asked = (each.__ray_call__.remote(lambda _: os.environ["RANK"]) for each in self.workers)
        name, is_hybrid = f"server_{self.replica_rank}", self.rollout_mode.value == "hybrid"
        gpus = [rank if is_hybrid else f"{name}/{rank}" for rank in await asyncio.gather(*asked)]
        named = ray.remote(Server).options(name=name, num_cpus=0)
        model = self.model_config
        server = named.remote(name, self.config, model.path, gpus, has_lora=bool(model.lora_rank))
        await server.launch_server.remote()
        self.servers, self._server_handle = [server], server
        self._server_address = await server.get_server_address.remote()

    async def sleep(self):
        await self.servers[0].wait_for_requests_to_drain.remote()
        await super().sleep()


class Adapter(base.BaseRollout):
    """In a rank it also enters that rank's own memory in the ledger."""

    def __init__(self, config, model_config, device_mesh, replica_rank=None):
        super().__init__(config, model_config, device_mesh)
        self.rank, self.is_colocated = int(os.environ["RANK"]), replica_rank is None
        own, place = divmod(self.rank, self.config.tensor_model_parallel_size)
        self.name = f"server_{own if self.is_colocated else replica_rank}"
        self.is_leader = place == 0
        if self.is_colocated:
            gpu.gpus = [str(self.rank)]
            gpu.use("to load the model", pretend_gpu.LOADING)
            charge_for_computing()
            copy_as_from_a_gpu()

    @functools.cached_property
    def server(self):
        return ray.get_actor(self.name)

    async def resume(self, tags):
        if self.is_leader:
            await self.server.wake_up.remote(tags=tags)

    async def release(self): ...

    async def update_weights(self, weights, global_steps=None, peft_config=None, **others):
        if self.is_colocated:
            faults.of(self.rank).trip(f"push-{global_steps}")
            gpu.use("to gather the weights", pretend_gpu.GATHERING)
            whole = {name: each.detach().clone() for name, each in weights}
        else:
            whole = {name: each async for name, each in weights}
        lora = peft_config and others["base_sync_done"] and peft_config
        if self.is_leader:
            await self.server.load.remote(whole, global_steps, lora)


@functools.cache
def copy_as_from_a_gpu():
    """verl gathers LoRA's weights with `.cpu()`, and counts on that to copy them."""
    from verl.workers.engine.fsdp import transformer_impl

    copying = mock.patch.object(torch.Tensor, "cpu", torch.Tensor.clone)
    transformer_impl.collect_lora_params = copying(transformer_impl.collect_lora_params)


@functools.cache
def charge_for_computing():
    from verl.workers.engine.fsdp import FSDPEngine

    compute = FSDPEngine.forward_backward_batch

    def forward_backward_batch(self, data, loss_function, forward_only=False):
        if not gpu.expands:
            gpu.broken(torch.OutOfMemoryError("CUDA out of memory, with no expandable segments"))
        gpu.use("to compute", pretend_gpu.COMPUTING)
        if not forward_only:
            faults.of(dist.get_rank()).trip(f"train-{self.lr_scheduler.last_epoch + 1}")
        return compute(self, data, loss_function, forward_only)

    FSDPEngine.forward_backward_batch = forward_backward_batch


base._ROLLOUT_REGISTRY["transformers", "async"] = f"{__name__}.Adapter"
replica.RolloutReplicaRegistry.register("transformers", lambda: Replica)
