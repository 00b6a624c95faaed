"""Has Ray, torch and DeepSpeed do on CPUs and gloo what a trainer asks of GPUs and NCCL.

ON_CPU_GPUS, ON_CPU_CPUS   what a new Ray cluster is told that it has
ON_CPU_FORK="MODULE ..."   fork a plain run's workers with these imported, to save time

The last rank passes the points ROLE-forward and ROLE-update, for policy, critic, reference and
reward. Whoever saves a tokenizer passes the point `save`.
"""

import functools
import os
import sys
import types

from cpu_hooks import after_import, before, point

sys.modules.setdefault("triton", None)  # with it, DeepSpeed's import needs a GPU


class _Device(str):
    """It is "cpu" to `Tensor.to`, and 0 where a name such as cuda:0 is put together."""

    def __format__(self, _):
        return "0"


def _fork_the_workers(modules, given):
    """Borrow raykeep's template process, which forks no worker that has a runtime environment."""
    from ray._private import services

    from raykeep._ray import embedded

    variables = (given.pop("runtime_env", None) or {}).get("env_vars", {})
    os.environ.update(variables, RAYKEEP_PRELOAD=modules)
    services.start_raylet = functools.partial(embedded._with_our_worker, services.start_raylet)


@after_import("ray")
def _logical_gpus(ray):
    init = ray.init

    @functools.wraps(init)
    def with_gpus(address=None, **given):
        joined = address or os.environ.get("RAY_ADDRESS")
        if joined and joined != "local":
            return init(address, **given)
        if not joined and (modules := os.environ.get("ON_CPU_FORK")):  # raykeep gives an address
            _fork_the_workers(modules, given)
        defaults = {
            "num_gpus": int(os.environ.get("ON_CPU_GPUS", 8)),
            "num_cpus": int(os.environ.get("ON_CPU_CPUS", 9)),
            "object_store_memory": 200 << 20,
        }
        return init("local", **defaults | given | {"include_dashboard": False})

    ray.init = with_gpus


@after_import("torch")
def _no_cuda(torch):
    """`is_available` stays false, so libraries that ask take their CPU paths."""
    cuda = torch.cuda
    cuda.current_device = lambda: _Device("cpu")
    cuda.device_count = lambda: 1
    for name in ("set_device", "synchronize", "current_stream"):
        setattr(cuda, name, lambda *_, **__: None)  # one each, or torch._dynamo cannot be imported
    cuda.get_device_properties = lambda _: types.SimpleNamespace(
        uuid=os.environ.get("CUDA_VISIBLE_DEVICES")
    )


@after_import("torch.distributed.device_mesh")
def _mesh_on_cpus(module):
    init = module.init_device_mesh
    module.init_device_mesh = lambda _, *args, **kwargs: init("cpu", *args, **kwargs)


@after_import("deepspeed")
def _deepspeed_without_kernels(deepspeed):
    import deepspeed.ops.adam as adam
    import torch

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

    class Adam(torch.optim.AdamW):
        def __new__(cls, parameters, adam_w_mode=True, adamw_mode=True, **settings):
            return torch.optim.AdamW(parameters, **settings)

    adam.FusedAdam = adam.DeepSpeedCPUAdam = Adam
    adam.fused_adam.FusedAdam = torch.optim.AdamW  # which `offload_states` checks for


@after_import("deepspeed")
def _points_in_the_engine(deepspeed):
    import torch.distributed as dist

    def passing(what, model, *_, **__):
        trained = "policy" if model.lr_scheduler is not None else "reference"
        roles = {"CriticModel": "critic", "RewardModel": "reward"}
        if dist.get_rank() == dist.get_world_size() - 1:
            point(f"{roles.get(type(model.module).__name__, trained)}-{what}")

    before(deepspeed.DeepSpeedEngine, "step", functools.partial(passing, "update"))
    before(deepspeed.DeepSpeedEngine, "forward", functools.partial(passing, "forward"))


@after_import("deepspeed")
def _one_gather_at_a_time(deepspeed):
    """Of several gathers, DeepSpeed 0.16 waits only for the last. On gloo that gives NaN."""

    def waiting(gather):
        def patched(*args, **kwargs):
            if (work := gather(*args, **kwargs)) is not None:
                work.wait()
            return work

        return patched

    backend = deepspeed.comm.TorchBackend
    for name in ("all_gather", "all_gather_into_tensor"):
        setattr(backend, name, waiting(getattr(backend, name)))


@after_import("transformers.tokenization_utils_base")
def _point_in_the_save(module):
    before(module.PreTrainedTokenizerBase, "save_pretrained", lambda *_, **__: point("save"))
