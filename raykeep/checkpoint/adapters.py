"""Describes a peft model's adapter, so that it can be exported with no live model at hand.

peft is looked for among the imported modules, since a process that lacks it has no such model.
"""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raykeep.checkpoint.flat_shards import flat_shards, has_flat_shards
from raykeep.checkpoint.wrappers import by_plain_names, layers_of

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
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def adapter_of(wrapped: Any, handles: Any = ()) -> Adapter | None:
    """Describe the model's adapter, if it has one. This reads no weight and needs no other rank."""
    peft, model = sys.modules.get("peft"), layers_of(wrapped)[-1]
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
    stand_ins = {key: sys.modules["torch"].empty(0, device="meta") for key in trained}
    keys = {id(each): key for key, each in stand_ins.items()}
    chosen = peft.get_peft_model_state_dict(model, stand_ins, name, save_embedding_layers=False)
    prefix = "" if is_peft_model(model) else PREFIX
    names = {keys[id(each)]: prefix + stored for stored, each in chosen.items()}
    if not names:
        return Adapter(refusal="the model no longer has its layers")
    if other := next((key for key in trained if trained[key] and key not in names), None):
        return Adapter(refusal=f"{other} is trained too, and is no part of it")
    base = settings["base_model_name_or_path"] or getattr(model, "name_or_path", None) or None
    if _has_another_vocabulary(model, base):
        return Adapter(refusal=f"the embedding has been resized, and no longer is that of {base}")
    return Adapter(settings | {"base_model_name_or_path": base, "inference_mode": True}, names)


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
    try:
        config = sys.modules["huggingface_hub"].try_to_load_from_cache(name, "config.json")
    except ValueError:  # it is no name on the hub either
        return None
    return Path(config).parent if isinstance(config, str) else None
