"""Keeps RL fine-tuning jobs on Ray alive."""

import importlib
from typing import TYPE_CHECKING, Any

from raykeep.errors import ActorLost, RaykeepError

if TYPE_CHECKING:
    from raykeep import checkpoint
    from raykeep.actor.kept import KeptActor
    from raykeep.calls.effects import once
    from raykeep.calls.methods import latest, readonly, setup
    from raykeep.driver.run import Run
    from raykeep.driver.start import start
    from raykeep.state.adapters import register_type
    from raykeep.weights.versions import Version, publish

__all__ = [
    "ActorLost",
    "KeptActor",
    "RaykeepError",
    "Run",
    "Version",
    "checkpoint",
    "latest",
    "once",
    "publish",
    "readonly",
    "register_type",
    "setup",
    "start",
]

# Imported on first use: `raykeep.checkpoint` and `raykeep status` work without importing Ray.
_MODULES = {
    "KeptActor": "actor.kept",
    "latest": "calls.methods",
    "readonly": "calls.methods",
    "setup": "calls.methods",
    "once": "calls.effects",
    "register_type": "state.adapters",
    "Version": "weights.versions",
    "publish": "weights.versions",
    "Run": "driver.run",
    "start": "driver.start",
}


def __getattr__(name: str) -> Any:
    if name == "checkpoint":
        return importlib.import_module("raykeep.checkpoint")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"raykeep.{_MODULES[name]}"), name)
