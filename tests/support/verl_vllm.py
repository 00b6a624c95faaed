"""A second plug-in, for verl's own vLLM server on the CPU build.

The file `pushes` gets the step and the checksum of the weights that the policy sends, and `served`
those of the weights that are in the engine at each request.
"""

import torch
from verl.workers.rollout.vllm_rollout import ServerAdapter
from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension as Extension
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer as Server
from vllm.model_executor.layers import utils

from tests.support.verl_cpu import faults


def without_packing(layer, remove_weight):
    """The CPU build packs each weight and drops it, so that verl's updates would miss it."""
    layer.cpu_linear = torch.nn.functional.linear


def checksum(weights):
    """It is the same however the engine fuses, pads and ties them."""
    return sum(int(w.view(torch.int32).sum()) for name, w in weights if "lm_head" not in name)


async def update_weights(self, weights, global_steps, _update=ServerAdapter.update_weights, **more):
    weights, self.use_shm = list(weights), True  # in place of CUDA IPC
    faults.note("pushes", global_steps, checksum(weights))
    await _update(self, iter(weights), global_steps, **more)


async def generate(self, *args, _generate=Server.generate, **kwargs):
    faults.note("served", self.global_steps, *await self.engine.collective_rpc("checksum"))
    return await _generate(self, *args, **kwargs)


utils.dispatch_cpu_unquantized_gemm = without_packing
Extension.checksum = lambda self: checksum(self.model_runner.model.named_parameters())
ServerAdapter.update_weights, Server.generate = update_weights, generate
