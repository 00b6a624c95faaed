"""Keeps RL fine-tuning jobs on Ray alive."""

import importlib
from typing import TYPE_CHECKING, Any

from raykeep.errors import ActorLost, RaykeepError

if TYPE_CHECKING:
    from raykeep import checkpoint
    from raykeep.actor.kept import KeptActor
    from raykeep.actor.methods import latest, readonly, setup
    from raykeep.actor.versions import Version, publish
    from raykeep.job.run import Run
    from raykeep.job.start import start

__all__ = [
    "ActorLost",
    "KeptActor",
    "RaykeepError",
    "Run",
    "Version",
    "checkpoint",
    "latest",
    "publish",
    "readonly",
    "setup",
    "start",
]

# Imported on first use: `raykeep.checkpoint` and `raykeep status` work without importing Ray.
_MODULES = {
    "KeptActor": "actor.kept",
    "latest": "actor.methods",
    "readonly": "actor.methods",
    "setup": "actor.methods",
    "Version": "actor.versions",
    "publish": "actor.versions",
    "Run": "job.run",
    "start": "job.start",
}


def __getattr__(name: str) -> Any:
    if name == "checkpoint":
        return importlib.import_module("raykeep.checkpoint")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"raykeep.{_MODULES[name]}"), name)
