"""Says where OpenRLHF's trainer is, in the form from which its own `fit` goes on."""

from typing import Any

Place = dict[str, Any]
LOADER = "data_loader_state_dict"
_BEGINNING = {"episode": 0, "global_step": 0, "total_consumed_prompts": 0, LOADER: {}}
_BEST = "best_eval_metric_key", "best_eval_metric_value", "latest_eval_metric_value"


def place_in(states: dict[str, Any]) -> Place:
    """Return the one in a checkpoint's states, or the beginning if there are none."""
    return _BEGINNING | {key: states[key] for key in (*_BEGINNING, *_BEST) if key in states}


def best_of(trainer: Any) -> Place:
    best, latest = trainer.best_eval_metric_value, trainer._latest_eval_metric_value
    return dict(zip(_BEST, (trainer.best_eval_metric_key, best, latest), strict=True))


def trained_groups(trainer: Any, names: list[str]) -> list[Any]:
    """Return the policy's and the critic's, as far as their checkpoints' folders are named."""
    groups = {"_actor": trainer.actor_model_group, "_critic": trainer.critic_model_group}
    return [groups[name] for name in names]
