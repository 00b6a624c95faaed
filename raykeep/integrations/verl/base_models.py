"""Notices an edit of the models that verl reads at each start, such as its reference policy."""

import json
import os
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from raykeep import RaykeepError
from raykeep.util import model_hash
from raykeep.util.log import ignoring

VARIABLE = "RAYKEEP_VERL_MODELS"  # for the ranks: each folder's hashes, as the driver found them
_KEYS = (
    *("actor_rollout_ref.model.path", "actor_rollout_ref.ref.model.path", "critic.model.path"),
    *("actor_rollout_ref.model.lora_adapter_path", "reward.reward_model.model_path"),
)


def _given(config: Any) -> dict[str, str]:
    return {key: str(path) for key in _KEYS if (path := OmegaConf.select(config, key))}


def require_outside(config: Any, run_folder: Path) -> None:
    """Refuse a model that the run's own result would replace."""
    results = [run_folder / name for name in ("model", "previous-model")]
    for key, path in _given(config).items():
        if Path(path).expanduser().resolve() in results:
            raise RaykeepError(
                f"{key} is {path}, which this run replaces with its result; give --dir a new folder"
            )


def identify(config: Any, *, has_critic: bool) -> tuple[dict[str, str], dict[str, str]]:
    """Return the settings that a resume compares, and the variable for the ranks."""
    given = {k: v for k, v in _given(config).items() if has_critic or not k.startswith("critic")}
    hashes = {path: model_hash.of_folder(path) for path in {*given.values()}}
    found = {path: each or _commit_of(path) for path, each in hashes.items()}
    settings = {f"{key}.{n}": v for key, path in given.items() for n, v in found[path].items()}
    return settings, {VARIABLE: json.dumps(hashes)}


def _commit_of(name: str) -> dict[str, str]:
    """Return the commit that a name on the hub stands for now. verl fetches the same file."""
    from transformers.utils.hub import cached_file

    if not os.environ.get("VERL_USE_MODELSCOPE"):
        with ignoring(OSError, ValueError):  # it is no such name
            return {"hub_commit": Path(str(cached_file(name, "config.json"))).parent.name}
    return {}


def require_unchanged() -> None:
    """Keep a rank that starts again from going on with another model than the run has had."""
    for path, then in json.loads(os.environ.get(VARIABLE, "{}")).items():
        model_hash.require_unchanged(path, then, model_hash.of_folder(path))
