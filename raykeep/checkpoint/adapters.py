"""Describes a peft model's adapter, so that it can be exported with no live model at hand.

peft is looked for among the imported modules, since a process that lacks it has no such model.
"""

import json
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raykeep.checkpoint.flat_shards import flat_shards, has_flat_shards
from raykeep.checkpoint.wrappers import by_plain_names, layers_of
from raykeep.util.imported import imported
from raykeep.util.log import ignoring

PREFIX = "base_model.model."  # of each name in an adapter's file
_KINDS = "LORA", "IA3"
# The other ways to initialise an adapter, such as PiSSA, also change the base's weights.
_HARMLESS_INITS = True, False, "gaussian", "eva", "orthogonal"


@dataclass(frozen=True)
class Adapter:
    """What `adapter_config.json` says, and which weights go beside it. It is stored as JSON."""

    config: dict[str, Any] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)  # in the file, by that in the model
    refusal: str | None = None  # why that folder would not be the trained model

    def refused(self) -> str:
        return (
            f"the adapter cannot be exported, as {self.refusal}. Give checkpoint.export the result "
            "of merge_and_unload(), or use peft's own save_pretrained"
        )


def is_peft_model(model: Any) -> bool:
    return (peft := imported("peft")) is not None and isinstance(model, peft.PeftModel)


def adapter_of(wrapped: Any, handles: Any = ()) -> Adapter | None:
    """Describe the model's adapter, if it has one. This reads no weight and needs no other rank."""
    peft, model = imported("peft"), layers_of(wrapped)[-1]
    if peft is None or not hasattr(model, "peft_config"):
        return None
    layer = peft.tuners.tuners_utils.BaseTunerLayer
    if not is_peft_model(model) and not any(isinstance(each, layer) for each in model.modules()):
        return None  # it has been merged
    if len(model.peft_config) != 1:
        return Adapter(refusal=f"the model has several: {', '.join(model.peft_config)}")
    ((name, config),) = model.peft_config.items()
    settings = json.loads(json.dumps(config.to_dict(), default=_as_json))
    if settings["peft_type"] not in _KINDS:
        return Adapter(refusal=f"it is of the type {settings['peft_type']}")
    if (init := settings.get("init_lora_weights", True)) not in _HARMLESS_INITS:
        return Adapter(refusal=f"init_lora_weights={init!r} has changed its base too")

    trained = _which_are_trained(wrapped, handles)
    prefix = "" if is_peft_model(model) else PREFIX
    names = {key: prefix + own for key in trained if (own := _name_in_its_file(key, name))}
    if names and settings.get("bias", "none") != "none":
        names |= {k: prefix + k for k in trained if trained[k] and k.endswith(".bias")} | names
    if not names:
        return Adapter(refusal="the model no longer has its layers")
    rest = (key for key in trained if key not in names)
    if other := next((key for key in rest if trained[key] or "trainable_tokens" in key), None):
        return Adapter(refusal=f"{other} is trained too, and is no part of it")
    base = settings["base_model_name_or_path"] or getattr(model, "name_or_path", None) or None
    if _has_another_vocabulary(model, base):
        return Adapter(refusal=f"the embedding has been resized, and no longer is that of {base}")
    return Adapter(settings | {"base_model_name_or_path": base, "inference_mode": True}, names)


def _name_in_its_file(key: str, adapter: str) -> str | None:
    """Name a weight as peft stores it. peft's own function would gather some of FSDP1's."""
    name = re.escape(adapter)
    if found := re.fullmatch(rf"(.+)\.modules_to_save\.{name}(\..+)", key):
        return found[1] + found[2]
    if found := re.fullmatch(rf"(.+\.(?:lora|ia3)_\w+)\.{name}(\..+)?", key):
        return found[1] + ("" if found[1].endswith("_magnitude_vector") else found[2] or "")
    return None


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)


def _which_are_trained(model: Any, handles: Any) -> dict[str, bool]:
    weights = (
        flat_shards(model, handles) if has_flat_shards(model) else model.state_dict(keep_vars=True)
    )
    found = by_plain_names(weights).items()
    return {name: getattr(each, "requires_grad", False) for name, each in found}


def _has_another_vocabulary(model: Any, base: str | None) -> bool:
    """Compare with the base's config, if that is on this machine."""
    size = getattr(getattr(model, "config", None), "vocab_size", None)
    folder = folder_of(base) if base else None
    if size is None or folder is None:
        return False
    return bool(json.loads((folder / "config.json").read_bytes()).get("vocab_size", size) != size)


def folder_of(name: str) -> Path | None:
    """Return the folder of a model that has been loaded by this name, with no download."""
    if Path(name, "config.json").is_file():
        return Path(name)
    config = None
    with ignoring(ValueError):  # it is no name on the hub either
        config = sys.modules["huggingface_hub"].try_to_load_from_cache(name, "config.json")
    return Path(config).parent if isinstance(config, str) else None
