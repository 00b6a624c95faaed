"""Amends the job under a drill, from inside its processes. `util/plugin.py` calls these.

The supervisor and the watchdog import this too, so what needs Ray or NumPy is imported on use.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from raykeep.drill.folder import TrialFolder
from raykeep.util import plugin

if TYPE_CHECKING:
    from raykeep.actor.process.observer import ActorObserver
    from raykeep.distributed.identity import ActorIdentity
    from raykeep.driver.hooks.base import RunHook
    from raykeep.driver.launch.parts import LaunchParts
    from raykeep.driver.launch.plan import LaunchPlan

_VARIABLE = "RAYKEEP_DRILL"


def environment_for(trial: TrialFolder) -> dict[str, str]:
    """Return the variables under which a command's job becomes this trial."""
    return {plugin.VARIABLE: __name__, _VARIABLE: str(trial.path)}


def alert_urls(_: Sequence[str]) -> Sequence[str]:
    return []


def launch_plan(plan: LaunchPlan) -> LaunchPlan:
    """Keep the launch away from the script's own folder, mirror and callbacks."""
    from raykeep.driver.launch.user_callbacks import UserCallbacks

    return replace(
        plan,
        folder=_trial().run,
        mirror=None,
        callbacks=UserCallbacks([]),
        ray_init={**plan.ray_init, "include_dashboard": False},
        observer=partial(_audit, _trial()),
    )


def run_hooks(hooks: list[RunHook], parts: LaunchParts) -> list[RunHook]:
    from raykeep.drill.pauses import Pauses

    return [*hooks, Pauses(_trial(), parts.actors, parts.cluster.vitals.get("raylet"))]


def _audit(trial: TrialFolder, identity: ActorIdentity) -> ActorObserver:
    from raykeep.drill.audit import Audit

    return Audit(trial, identity)


def _trial() -> TrialFolder:
    return TrialFolder(Path(os.environ[_VARIABLE]))
