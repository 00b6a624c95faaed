"""Keeps RL fine-tuning jobs on Ray alive."""

import importlib
from typing import TYPE_CHECKING, Any

from raykeep.errors import ActorLost, RaykeepError
from raykeep.stored_names import exported

if TYPE_CHECKING:
    from raykeep import checkpoint, rewards
    from raykeep.actor.api.kept import KeptActor
    from raykeep.actor.api.retrying import retrying
    from raykeep.actor.api.wrapping import wrap
    from raykeep.calls.effects import once
    from raykeep.calls.lookup import get_actor
    from raykeep.calls.methods import latest, push, readonly, setup
    from raykeep.calls.per_rank import per_rank
    from raykeep.calls.scope import restoring
    from raykeep.driver.cluster.resources import cluster_resources
    from raykeep.driver.run import Run
    from raykeep.driver.start import start
    from raykeep.events.callback import Callback, RunView
    from raykeep.options import Divergence, Snapshots
    from raykeep.state.adapters import register_type
    from raykeep.weights.versions import Version, publish

__all__ = [
    "ActorLost",
    "Callback",
    "Divergence",
    "KeptActor",
    "RaykeepError",
    "Run",
    "RunView",
    "Snapshots",
    "Version",
    "checkpoint",
    "cluster_resources",
    "get_actor",
    "latest",
    "once",
    "per_rank",
    "publish",
    "push",
    "readonly",
    "register_type",
    "restoring",
    "retrying",
    "rewards",
    "setup",
    "start",
    "wrap",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `raykeep.checkpoint` and `raykeep status` need no Ray."""
    if name in ("checkpoint", "rewards"):
        return importlib.import_module(f"raykeep.{name}")
    return exported(__name__, __all__, name)
