"""A plug-in with which verl trains on CPUs: a platform, and a rollout server on transformers.

The server has the shape of verl's vLLM one: a named async actor that the ranks push weights to.
Each push adds its step and checksum to the file `pushes` in the folder that FAULTS names.
"""

import contextlib
import os
import sys
import zlib

for absent in ("trl", "deepspeed"):  # verl would import them, and fails on today's TRL
    sys.modules.setdefault(absent, None)

import ray  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
import transformers  # noqa: E402
from torch.distributed.fsdp import _init_utils  # noqa: E402
from verl.plugin.platform.platform_cuda import PlatformCUDA  # noqa: E402
from verl.plugin.platform.platform_manager import PlatformRegistry, set_platform  # noqa: E402

from tests.support.faults import Faults  # noqa: E402

faults = Faults(os.environ["FAULTS"])


class DeviceId(str):
    """It is "cpu" as a device, and 0 in verl's f"{name}:{id}"."""

    def __format__(self, spec):
        return "0"


class DeviceModule:
    manual_seed, get_rng_state = staticmethod(torch.manual_seed), staticmethod(torch.get_rng_state)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        answers = {
            "is_available": True,
            "current_device": DeviceId("cpu"),
            "get_device_name": "CPU",
        }
        answers["mem_get_info"] = 1 << 30, 1 << 31
        return lambda *args, **kwargs: answers.get(name, 0)


def returning(value):
    return lambda self, *args, **kwargs: value


@PlatformRegistry.register(platform="cpu")
class Cpu(PlatformCUDA):
    device_name, vendor_name, device_module = "cpu", "none", DeviceModule()
    is_available = is_platform_available = returning(True)
    set_device = synchronize = empty_cache = set_allocator_settings = returning(None)
    current_device, device_count = returning(DeviceId("cpu")), returning(1)
    communication_backend_name = returning("gloo")
    ray_resource_name = returning("NPU")  # a logical resource, which verl's check accepts
    nvtx_range = returning(contextlib.nullcontext())

    def ray_resource_options(self, amount):
        return {"resources": {"NPU": amount}}


def init_with_gloo(backend=None, _init=dist.init_process_group, **options):
    return _init("gloo" if backend == "cpu:gloo,cpu:gloo" else backend, **options)


def load_critic(_load=transformers.AutoModelForTokenClassification.from_pretrained, **options):
    return _load(**options | {"attn_implementation": "eager"})  # verl insists on flash attention


set_platform(Cpu())
transformers.AutoModelForTokenClassification.from_pretrained = load_critic
torch.Tensor.pin_memory = lambda self, *args, **kwargs: self
_init_utils._check_module_states_for_sync_module_states = lambda states: None  # FSDP1 on gloo
dist.init_process_group = init_with_gloo

from verl.workers.rollout import base, replica  # noqa: E402


class Server:
    def __init__(self, path, length):
        self.path, self.length = path, length

    async def launch_server(self):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(self.path).eval()
        self.step, self.is_awake = None, True

    async def sleep(self):
        self.is_awake = False

    async def wake_up(self):
        self.is_awake = True

    async def load(self, weights, step):
        assert self.is_awake
        faults.trip(f"load-{step}")
        self.model.load_state_dict(weights, strict=False)
        self.step = step
        checksum = zlib.crc32(b"".join(v.float().numpy().tobytes() for v in weights.values()))
        with (faults.folder / "pushes").open("a") as file:
            print(step, f"{checksum:08x}", file=file)

    async def generate(self, request_id, prompt_ids, sampling_params, **_):
        assert self.is_awake
        assert self.step is not None
        faults.trip(f"generate-{self.step}")
        with (faults.folder / "prompts").open("a") as file:
            print(self.step, *prompt_ids, file=file)
        seed = zlib.crc32(repr((prompt_ids, request_id, self.step)).encode())
        draw, ids, log_probs = torch.Generator().manual_seed(seed), list(prompt_ids), []
        with torch.no_grad():
            for _ in range(self.length):
                scores = self.model(torch.tensor([ids])).logits[0, -1].float().log_softmax(-1)
                ids.append(int(torch.multinomial(scores.exp(), 1, generator=draw)))
                log_probs.append(float(scores[ids[-1]]))
        return replica.TokenOutput(
            token_ids=ids[len(prompt_ids) :],
            log_probs=log_probs,
            stop_reason="completed",
            extra_fields={"global_steps": self.step},
        )


class Replica(replica.RolloutReplica):
    async def launch_servers(self):
        await self.workers[0].__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id())
        named = ray.remote(Server).options(name=f"server_{self.replica_rank}", num_cpus=0)
        server = named.remote(self.model_config.path, self.config.response_length)
        await server.launch_server.remote()
        self.servers, self._server_handle = [server], server
        self._server_address = f"server{self.replica_rank}"


class Adapter(base.BaseRollout):
    handle = None

    def _server(self):
        self.handle = self.handle or ray.get_actor("server_0")
        return self.handle

    async def resume(self, tags):
        if dist.get_rank() == 0:
            await self._server().wake_up.remote()

    async def release(self): ...

    async def update_weights(self, weights, global_steps=None, **_):
        faults.of(dist.get_rank()).trip(f"push-{global_steps}")
        whole = {name: each.detach().clone() for name, each in weights}
        if dist.get_rank() == 0:
            await self._server().load.remote(whole, global_steps)


def score(data_source, solution_str, ground_truth, **_):
    faults.trip("reward")
    return float(solution_str.split().count("3"))


base._ROLLOUT_REGISTRY["transformers", "async"] = f"{__name__}.Adapter"
replica.RolloutReplicaRegistry.register("transformers", lambda: Replica)
