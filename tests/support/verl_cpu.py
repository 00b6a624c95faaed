"""A plug-in with which verl trains on CPUs: a platform, and the rollout of `verl_rollout.py`."""

import contextlib
import os
import sys

for absent in ("trl", "deepspeed"):  # verl would import them, and fails on today's TRL
    sys.modules.setdefault(absent, None)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
import transformers  # noqa: E402
from torch.distributed.fsdp import _init_utils  # noqa: E402
from verl.plugin.platform.platform_cuda import PlatformCUDA  # noqa: E402
from verl.plugin.platform.platform_manager import PlatformRegistry, set_platform  # noqa: E402

from tests.support.faults import Faults  # noqa: E402
from tests.support.pretend_gpu import this_process as gpu  # noqa: E402

faults = Faults(os.environ["FAULTS"])


class DeviceId(str):
    """It is "cpu" as a device, and 0 in verl's f"{name}:{id}"."""

    def __format__(self, spec):
        return "0"


class DeviceModule:
    manual_seed, get_rng_state = staticmethod(torch.manual_seed), staticmethod(torch.get_rng_state)
    empty_cache = staticmethod(gpu.empty_cache)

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
    set_device = synchronize = returning(None)
    empty_cache = staticmethod(gpu.empty_cache)
    current_device, device_count = returning(DeviceId("cpu")), returning(1)
    communication_backend_name = returning("gloo")
    ray_resource_name = returning("NPU")  # a logical resource, which verl's check accepts
    nvtx_range = returning(contextlib.nullcontext())

    def set_allocator_settings(self, settings):
        gpu.expands = settings == "expandable_segments:True"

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

from tests.support import verl_rollout  # noqa: E402, F401


def score(data_source, solution_str, ground_truth, **_):
    faults.trip("reward")
    return float(solution_str.split().count("3"))
