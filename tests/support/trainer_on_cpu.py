"""Lets the Hugging Face Trainer run DDP, FSDP and ZeRO on gloo ranks, with no GPU.

In a script under `torchrun`, before it imports transformers:

    layout = trainer_on_cpu.arguments("fsdp2")
    args = transformers.TrainingArguments(output_dir, **layout)

accelerate shards only on what it takes for GPUs, so it is told that the ranks have some, and that
their device is the CPU. ZeRO needs an environment with DeepSpeed.
"""

import contextlib
import functools
import inspect
import os
import sys

LAYOUTS = "one", "ddp", "fsdp1", "fsdp2", "zero2", "zero3"


def arguments(layout, **more):
    """Patch this process, and return the arguments. `more` joins FSDP's or ZeRO's config."""
    os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")
    if layout in ("one", "ddp"):
        return {"use_cpu": True}
    sys.modules.setdefault("triton", None)  # with it, DeepSpeed's import needs a GPU
    _pretend_gpus()
    version = int(layout[-1])
    if layout.startswith("fsdp"):
        _fsdp1_offloads_nothing()
        config = {"fsdp_version": version, "state_dict_type": "FULL_STATE_DICT"}
        config |= {"version": version, "sync_module_states": False} | more
        return {"fsdp": "full_shard auto_wrap", "fsdp_config": config}
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    zero = {"stage": version, "stage3_gather_16bit_weights_on_model_save": True}
    zero |= dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 100_000)
    automatic = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"
    config = dict.fromkeys(automatic, "auto") | {"zero_optimization": zero | more}
    return {"deepspeed": config}


def _pretend_gpus():
    import accelerate

    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    on_gpus = "gloo", accelerate.DistributedType.MULTI_GPU
    accelerate.PartialState._prepare_backend = lambda *_, **__: on_gpus


def _fsdp1_offloads_nothing():
    """It would free or reuse the buffers that it believes to have copied to the host."""
    from torch.distributed.fsdp import _flat_param, _optim_utils

    _flat_param.FlatParamHandle.to_cpu = lambda _: contextlib.nullcontext()
    unflatten = inspect.unwrap(_optim_utils._unflatten_orig_param_states)
    with_clones = functools.wraps(unflatten)(lambda *args: unflatten(*args[:-1], cpu_offload=False))
    _optim_utils._unflatten_orig_param_states = with_clones
