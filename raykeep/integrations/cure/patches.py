"""Lists the names of CURE's that raykeep patches or relies on, and finds those that are gone."""

import inspect

from raykeep.integrations import patching
from raykeep.integrations.cure import saving

EXPERIMENT = "train_utils.base_exp:BasePPOExp"
TRAINER = "train_utils.rl.trainer:RayPPOTrainer"
GROUP = "train_utils.rl.actors:PPORayActorGroup"

_NEEDED = {
    EXPERIMENT: "run",
    TRAINER: "train make_experience ppo_local_train_policy",
    GROUP: "_initiate_actors async_ppo_train async_save_model async_run_method",
    "train_utils.rl.actors:PolicyRayActor.__ray_actor_class__": (
        "init_model_from_pretrained _set_pad_token_id forward empty_cache save_model "
        "ppo_train training_step"
    ),
}
_SETTINGS = (
    *("pretrain", "save_path", "optimized_model_name"),
    *("separate_training", "rl_data", "rl_code_data", "rl_case_data"),
)


def is_cure() -> bool:
    """Say whether the program's `train_utils` has CURE's three classes, in their modules."""
    is_complete = all(map(patching.find, (EXPERIMENT, TRAINER, GROUP)))
    return is_complete and inspect.iscoroutinefunction(patching.find(f"{EXPERIMENT}.run"))


def missing(config: object) -> list[str]:
    """Return the names that the level Actors needs, and this CURE or its config lacks."""
    settings = [f"the setting {name}" for name in _SETTINGS if not hasattr(config, name)]
    return [*patching.missing(_NEEDED), *patching.missing(saving.NEEDED), *settings]
