"""Exports the adapter of a LoRA run: as a folder that peft opens, or merged into its base."""

import math
import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from raykeep.checkpoint.adapters import PREFIX, Adapter
from raykeep.checkpoint.exporting import export_stored, export_tensors
from raykeep.checkpoint.model_folder import Export
from raykeep.checkpoint.stored_models import StoredModel
from raykeep.errors import RaykeepError

_VERL = "actor_rollout_ref.model"
_PLAIN_LORA = re.compile(r"(?:base_model\.model\.)?(.+)\.(lora_[AB])(?:\.default)?\.weight")
_OF_AN_ADAPTER = re.compile(r"\.(lora_|ia3_|modules_to_save\.|token_adapter\.)")


def alpha_of(config: Mapping[str, Any]) -> float | None:
    """Return the alpha that a recipe's or verl's settings give its adapter, if they do."""
    if rank := config.get("lora.rank"):
        return float(config.get("lora.alpha") or 2 * rank)
    is_new = config.get(f"{_VERL}.lora_rank") and not config.get(f"{_VERL}.lora_adapter_path")
    return float(config[f"{_VERL}.lora_alpha"]) if is_new else None


def adapter_in(model: StoredModel, asked: float | None, of_the_run: float | None) -> Adapter | None:
    """Return the weights' adapter, if they have one. The other two are values of its alpha."""
    if asked is not None and not 0 < asked < math.inf:
        raise RaykeepError(f"--lora-alpha must be above 0, not {asked:g}")
    if (adapter := model.note.adapter) is not None:
        if adapter.refusal:
            raise RaykeepError(adapter.refused())
        if asked not in (None, own := adapter.config.get("lora_alpha")):
            raise RaykeepError(f"the adapter was trained with the alpha {own}; drop --lora-alpha")
        return adapter
    if not (names := list(filter(_OF_AN_ADAPTER.search, model.weights))):
        if asked is not None:
            raise RaykeepError(f"{model.checkpoint.folder} holds no weights of an adapter")
        return None
    if (alpha := asked or of_the_run) is None:
        raise RaykeepError(
            "those weights have an adapter, and were saved without its config. If it is plain LoRA "
            "on a frozen base, with no rslora or alpha_pattern, give its alpha with --lora-alpha"
        )
    return _plain_lora({name: model.weights[name].shape for name in names}, alpha)


def _plain_lora(shapes: Mapping[str, tuple[int, ...]], alpha: float) -> Adapter:
    found = {name: match for name in shapes if (match := _PLAIN_LORA.fullmatch(name))}
    ranks = {shapes[name][0] for name, match in found.items() if match[2] == "lora_A"}
    if (others := shapes.keys() - found.keys()) or len(ranks) != 1:
        what = min(others, default="several ranks")
        raise RaykeepError(
            f"the adapter has {what}, so it is no plain LoRA, and it was saved without its config. "
            "Load it, and give the model to checkpoint.export"
        )
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": ranks.pop(), "lora_alpha": alpha}
    config["target_modules"] = sorted({match[1] for match in found.values()})
    return Adapter(config, {name: f"{PREFIX}{m[1]}.{m[2]}.weight" for name, m in found.items()})


def merge(stored: StoredModel, target: Export, base: str) -> None:
    """Unlike any other export, this holds the whole model in host memory."""
    import peft

    from raykeep.recipes.models.pretrained import Pretrained

    assert target.adapter is not None
    if target.model is None or target.adapter.config["task_type"] not in (None, "CAUSAL_LM"):
        raise RaykeepError(
            "--merge takes a causal language model that transformers builds without the model's "
            "own code; export the adapter, and merge it with peft"
        )
    try:
        target.path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=f".{target.path.name}.", dir=target.path.parent
        ) as at:
            export_stored(stored, replace(target, path=Path(at, "adapter"), dtype=None))
            wrapper = peft.PeftModel.from_pretrained(Pretrained.find(base).model(), f"{at}/adapter")
    except OSError as error:
        raise RaykeepError(f"cannot write {target.path}: {error.strerror}") from error
    with torch.no_grad():
        expected = wrapper.eval()(input_ids=(tokens := torch.arange(4)[None])).logits
        model = wrapper.merge_and_unload()
        difference = (model(input_ids=tokens).logits - expected).abs().max()
    if not difference <= 1e-3 * expected.abs().max():
        raise RaykeepError(
            "merging changes what the model computes, as it does if the adapter is on one of two "
            "tied weights; export the adapter, without --merge"
        )
    export_tensors(model.state_dict(), replace(target, model=model, adapter=None))
