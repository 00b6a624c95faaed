"""A plug-in for verl that notes each trained model's whole state before and after an update.

It adds a line of JSON to the file `whole` in the folder that FAULTS names, and to `built` one for
each model that a rank builds. Name it after `tests.support.verl_cpu`.
"""

import json
import os
import sys
import zlib
from pathlib import Path

import torch
import torch.distributed as dist

from raykeep.util.ownership import after_each_import

ENGINE = "verl.workers.engine.fsdp.transformer_impl"


def note(name, **fields):
    if dist.get_rank() == 0:
        with Path(os.environ["FAULTS"], name).open("a") as file:
            print(json.dumps(fields), file=file)


def checksum(parameter, tensor):
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    else:  # a shard of one of FSDP1's flat parameters
        dist.all_gather_object(shards := [None] * dist.get_world_size(), tensor.detach().clone())
        tensor = torch.cat(shards)[: sum(parameter._numels)]
    return zlib.crc32(tensor.detach().float().numpy().tobytes())


def whole(engine):
    parameters = engine.optimizer.param_groups[0]["params"]
    states = [(each, engine.optimizer.state.get(each, {})) for each in parameters]
    return {
        "weights": [checksum(each, getattr(each, "_local_shard", each)) for each in parameters],
        "moments": [checksum(p, s[n]) for p, s in states for n in ("exp_avg", "exp_avg_sq") if s],
        "steps": [int(state["step"]) for _, state in states if state],
        "schedule": [engine.lr_scheduler.last_epoch, engine.optimizer.param_groups[0]["lr"]],
    }


def role_of(engine):
    if engine.engine_config.forward_only:
        return "reference"
    return "critic" if engine.model_config.model_type == "value_model" else "actor"


def patch(module):
    cls = getattr(module, "FSDPEngine", None) if module.__name__ == ENGINE else None
    if cls is None or hasattr(cls, "is_noted"):
        return
    cls.is_noted = True
    train, advance, wrap = cls.train_batch, cls.lr_scheduler_step, cls._build_fsdp_module

    def train_batch(self, *args, **kwargs):
        note("whole", role=role_of(self), ranks=dist.get_world_size(), before=whole(self))
        return train(self, *args, **kwargs)

    def lr_scheduler_step(self):
        rate = advance(self)
        note("whole", role=role_of(self), ranks=dist.get_world_size(), after=whole(self))
        return rate

    def build_fsdp_module(self, model):
        (weight, *_) = (v for n, v in model.named_parameters() if "q_proj" in n and v.dim() == 2)
        note(
            "built", role=role_of(self), is_read=bool(weight.any()) if not weight.is_meta else None
        )
        return wrap(self, model)

    cls.train_batch, cls.lr_scheduler_step = train_batch, lr_scheduler_step
    cls._build_fsdp_module = build_fsdp_module


class Patcher:
    def patch(self, module):
        patch(module)


patcher = Patcher()
after_each_import(patcher.patch)
for each in {ENGINE} & sys.modules.keys():
    patcher.patch(sys.modules[each])
