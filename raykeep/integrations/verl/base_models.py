"""Names the models that verl reads at each start, such as its reference policy."""

import os
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from raykeep import RaykeepError
from raykeep.integrations import base_models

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
    return base_models.identify(given, asks_the_hub=not os.environ.get("VERL_USE_MODELSCOPE"))
