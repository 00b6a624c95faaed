"""Adds, saves and merges a LoRA adapter through peft."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from raykeep import RaykeepError
from raykeep.recipes.config import Lora
from raykeep.recipes.models import sharding
from raykeep.util.log import ignoring


def add(model: Any, lora: Lora) -> Any:
    """Puts the adapter's layers into `model`, and returns peft's wrapper around it."""
    import peft

    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        target_modules=list(lora.targets) or "all-linear",
        task_type="CAUSAL_LM",
    )
    made: list[tuple[Any, str, Any]] = []
    try:
        with register_module_parameter_registration_hook(lambda *each: made.append(each)):
            wrapper = peft.get_peft_model(model, settings).eval()
    except ValueError as error:
        raise RaykeepError(f"lora.targets: {str(error).splitlines()[0][:300]}") from error
    if others := [n for n, p in model.named_parameters() if p.requires_grad and "lora_emb" in n]:
        raise RaykeepError(f"lora.targets must be linear layers, which {others[0]} is not")
    # peft moves an adapter to its layer's type and device, and the meta device drops the values.
    for module, name, drawn in made:
        if (moved := getattr(module, name)).is_meta and not drawn.is_meta:
            values = drawn.detach().to(model.dtype).to(moved.dtype)
            setattr(module, name, torch.nn.Parameter(values, moved.requires_grad))
    return wrapper


def layers(model: Any) -> dict[str, Any]:
    found = ((name.removesuffix(".default"), each) for name, each in model.named_modules())
    return {n: m for n, m in found if n.endswith((".lora_A", ".lora_B")) and hasattr(m, "weight")}


def weights(model: Any) -> dict[str, Tensor]:
    return {f"{name}.weight": layer.weight.detach() for name, layer in layers(model).items()}


def save(wrapper: Any, base: str, folder: Path, tokenizer: Any) -> None:
    """Write the adapter as a folder that peft opens. Every rank calls this."""
    from safetensors.torch import save_file

    found = weights(wrapper.get_base_model())
    whole = {f"base_model.model.{name}": sharding.whole(each).cpu() for name, each in found.items()}
    if sharding.rank() == 0:
        draft = folder.with_name(f".{folder.name}.draft")
        with ignoring(OSError):
            shutil.rmtree(draft)
        settings = wrapper.peft_config["default"]
        settings.base_model_name_or_path = base
        settings.target_modules = sorted(settings.target_modules)
        settings.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        save_file(whole, draft / "adapter_model.safetensors", {"format": "pt"})
        _delete_result(folder, set(os.listdir(draft)))
        draft.rename(folder)


def remove(folder: Path, like: Path) -> None:
    """Delete the folder, if it holds an adapter with the files of the one at `like`."""
    if sharding.rank() == 0 and (folder / "adapter_config.json").exists():
        _delete_result(folder, set(os.listdir(like)))


def _delete_result(folder: Path, ours: set[str]) -> None:
    """Delete an earlier launch's adapter or export, unless the user has added to it."""
    if not folder.exists():
        return
    with ignoring(OSError, ValueError, LookupError):
        ours |= {*json.loads((folder / "manifest.json").read_bytes())["body"]["layout"]["export"]}
    if others := set(os.listdir(folder)) - ours:
        raise RaykeepError(f"{folder} holds {min(others)}, which this run did not write; move it")
    shutil.rmtree(folder)


def merge(wrapper: Any) -> None:
    """Adds the adapter into the model's own weights and takes its layers out, for good."""
    with torch.no_grad():
        for module in wrapper.modules():
            if hasattr(module, "get_delta_weight") and hasattr(module, "base_layer"):
                change = sharding.whole(module.lora_B.default.weight) @ sharding.whole(
                    module.lora_A.default.weight
                )
                change = (change.T if module.fan_in_fan_out else change) * module.scaling["default"]
                weight = module.base_layer.weight
                weight.add_(sharding.like(weight, change))
    wrapper.unload()
