"""Exports the adapter of a LoRA run: as a folder that peft opens, or merged into its base."""

import json
import math
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raykeep import disk
from raykeep.checkpoint.exporting import export, weights_in
from raykeep.checkpoint.model_folder import Export, exported_dtype
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.staging import MIB
from raykeep.checkpoint.stored import StoredSource
from raykeep.checkpoint.writer import write_shards
from raykeep.errors import RaykeepError

_VERL = "actor_rollout_ref.model"
_WEIGHT = re.compile(r"(?:base_model\.model\.)?(.+)\.(lora_[AB])(?:\.default)?\.weight")
_WRAPPERS = re.compile(r"_(?:fsdp|checkpoint)_wrapped_module\.|_orig_mod\.")
_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def alpha_of(config: Mapping[str, Any]) -> float | None:
    """Return the alpha of a recipe's or verl's adapter, or None for a run that has none."""
    if rank := config.get("lora.rank"):
        return float(config.get("lora.alpha") or 2 * rank)
    return float(config[f"{_VERL}.lora_alpha"]) if config.get(f"{_VERL}.lora_rank") else None


def write(
    checkpoint: Checkpoint, key: str | None, target: Export, *, base: str, alpha: float, merge: bool
) -> None:
    path = target.path.resolve()
    is_ours = path.is_dir() and (path / _CONFIG).exists() and (path / ".raykeep-export").exists()
    if not merge and path.exists() and not is_ours and (not path.is_dir() or os.listdir(path)):
        raise RaykeepError(f"{path} holds something that is no exported adapter; choose another")
    if not 0 < alpha < math.inf:
        raise RaykeepError(f"--lora-alpha must be above 0, not {alpha:g}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as scratch:
            (draft := Path(scratch, "adapter")).mkdir()
            _write_adapter(checkpoint, key, target, draft, base, alpha)
            if merge:
                _merge(draft, target, base)
            else:
                disk.swap_in(draft, path)
    except OSError as error:
        raise RaykeepError(f"cannot write {path}: {error.strerror}") from error


def _write_adapter(
    checkpoint: Checkpoint, key: str | None, target: Export, folder: Path, base: str, alpha: float
) -> None:
    half, sources, modules = max(target.budget // 2, MIB), {}, set()
    for name, each in weights_in(checkpoint, key).items():
        if found := _WEIGHT.fullmatch(_WRAPPERS.sub("", name)):
            dtype = exported_dtype(each.dtype, target.dtype)
            stored = f"base_model.model.{found[1]}.{found[2]}.weight"
            sources[stored] = StoredSource(checkpoint, each, dtype, half)
            modules.add(found[1])
    if not sources:
        raise RaykeepError(f"{checkpoint.folder} holds no weights of an adapter by their names")
    rank = next(each.shape[0] for name, each in sources.items() if ".lora_A." in name)
    target.add_files(folder)
    (folder / "config.json").unlink()  # with which transformers would look for a whole model
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base}
    settings |= {"r": rank, "lora_alpha": alpha, "target_modules": sorted(modules)}  # type: ignore[dict-item]
    (folder / _CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
    (folder / ".raykeep-export").touch()
    write_shards(folder, {_WEIGHTS: dict(sources)}, half)


def _merge(adapter: Path, target: Export, base: str) -> None:
    """Unlike any other export, this holds the whole model in host memory."""
    import peft

    from raykeep.recipes.models import lora
    from raykeep.recipes.models.pretrained import Pretrained

    pretrained = Pretrained.find(base)
    model = pretrained.model()
    lora.merge(peft.PeftModel.from_pretrained(model, adapter))
    limits = {"budget": target.budget, "shard_size": target.shard_size}
    export(model, target.path, pretrained.tokenizer(), dtype=target.dtype, **limits)  # type: ignore[arg-type]
