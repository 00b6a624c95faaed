"""Notes in a checkpoint what an export must know of a model, beside its weights."""

import json
from typing import Any, NamedTuple

from raykeep.checkpoint.adapters import Adapter, adapter_of, is_peft_model
from raykeep.checkpoint.wrappers import has_own_config, layers_of
from raykeep.util.log import ignoring


class ModelNote(NamedTuple):
    """What is known of a transformers or peft model. One that is saved as a state dict has none."""

    origin: str | None = None  # the folder or the name on the hub that it was loaded from
    adapter: Adapter | None = None
    config: dict[str, Any] | None = None  # as it was trained, with any overrides


def notes_on(module: Any, key: str, handles: Any = ()) -> dict[str, Any]:
    """Return a `ModelNote`, as JSON, for each such model at or below a module, by its key."""
    model = layers_of(module)[-1]
    if not is_peft_model(model) and not has_own_config(model):
        children = ((f"{key}.{name}".lstrip("."), each) for name, each in model.named_children())
        return {k: v for name, each in children for k, v in notes_on(each, name, handles).items()}
    try:
        adapter = adapter_of(module, handles)
    except Exception as error:  # which must not cost a save
        adapter = Adapter(refusal=f"peft could not describe it ({error!r})")
    note: dict[str, Any] = {"adapter": adapter and vars(adapter)}
    with ignoring(Exception):  # peft also wraps models that have no config
        note["origin"] = str(model.config.name_or_path or "") or None
        note["config"] = json.loads(model.config.to_json_string())
    return {key: note}


def note_at(layout: dict[str, Any], key: str) -> ModelNote:
    note = layout.get("models", {}).get(key, {})
    adapter = Adapter(**note["adapter"]) if note.get("adapter") else None
    return ModelNote(note.get("origin"), adapter, note.get("config"))
