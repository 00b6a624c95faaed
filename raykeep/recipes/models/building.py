"""Builds a role's model without storage, shards it, and only then gives it memory and weights."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import Parameter

from raykeep.recipes.config import Lora
from raykeep.recipes.models import lora, sharding, weight_files
from raykeep.recipes.models.pretrained import Pretrained


class Built(NamedTuple):
    model: Any
    peft: Any  # the wrapper around it, if it has an adapter
    read_weights: Callable[[], None]  # until this is called, the pretrained ones are undefined


def build(
    pretrained: Pretrained,
    device: torch.device,
    dtype: torch.dtype,
    *,
    bf16: bool = False,
    adapter: Lora | None = None,
    frozen: bool = False,
) -> Built:
    """Build the model, with its weights in `dtype`. With `bf16`, FSDP gathers them in bfloat16."""
    model = pretrained.skeleton(dtype)
    is_quantised = getattr(model.config, "quantization_config", None) is not None
    plan = None if is_quantised else weight_files.plan(model, pretrained.on_this_node())
    if plan is None:
        print(
            f"warning: the files of {pretrained.name} do not match its weights one by one, "
            "so each process reads the whole model into host memory first",
            file=sys.stderr,
        )
        model, plan = pretrained.model(bf16=dtype == torch.bfloat16), {}
    # By their modules, since an adapter changes their names and FSDP the tensors.
    places = {name: _place(model, name) for name in plan}
    peft = lora.add(model, adapter) if adapter and adapter.rank else None
    sharding.shard(model.requires_grad_(False) if frozen else model, device, bf16=bf16)
    for weight in (each for each in model.parameters() if each.is_meta):
        own = Parameter(torch.empty_like(weight, device=device), weight.requires_grad)
        vars(own).update(vars(weight))
        torch.utils.swap_tensors(weight, own)  # which leaves tied weights tied
    model.to(device)  # for the buffers, and for FSDP to see its new shards

    def read_weights() -> None:
        weight_files.read({name: getattr(*place) for name, place in places.items()}, plan)
        pretrained.on_this_node()  # which raises if the files have changed meanwhile

    return Built(model, peft, read_weights)


def _place(model: Any, name: str) -> tuple[Any, str]:
    module, _, attribute = name.rpartition(".")
    return model.get_submodule(module), attribute
