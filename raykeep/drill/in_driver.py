"""Does the driver's part of a drill: it runs in the trial's folder, and pauses between steps."""

import math
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from raykeep.drill.folder import VARIABLE, FinalState, Pause, Permission, TrialFolder
from raykeep.drill.in_actor import Audit
from raykeep.driver.hooks.base import RunHook
from raykeep.driver.launch.parts import LaunchParts
from raykeep.driver.launch.plan import LaunchPlan
from raykeep.driver.launch.user_callbacks import UserCallbacks
from raykeep.errors import RaykeepError
from raykeep.state.full_hashes import fingerprints_of
from raykeep.store import documents
from raykeep.store.folder import DRIVER
from raykeep.util.log import ignoring


def launch_plan(plan: LaunchPlan) -> LaunchPlan:
    """Keep the launch away from the script's own folder, mirror and callbacks."""
    return replace(
        plan,
        folder=_trial().run,
        mirror=None,
        callbacks=UserCallbacks([]),
        ray_init={**plan.ray_init, "include_dashboard": False},
        observer=partial(Audit, _trial()),
    )


def run_hooks(hooks: list[RunHook], parts: LaunchParts) -> list[RunHook]:
    return [*hooks, _Pauses(parts)]


def _trial() -> TrialFolder:
    return TrialFolder(Path(os.environ[VARIABLE]))


class _Pauses(RunHook):
    def __init__(self, parts: LaunchParts) -> None:
        self._trial, self._actors = _trial(), parts.actors
        self._raylet = parts.cluster.vitals.get("raylet")

    def between_steps(self, finished: float) -> None:
        """Wait until the drill permits the next step, so that it can hit even a very short one."""
        said, path = False, self._trial.permission
        while (permission := documents.read(Permission, path)) and permission.step < finished:
            if not said:
                pause = Pause(finished, os.getpid(), self._raylet)
                with ignoring(OSError):  # the drill has filled the disk, and will clear it
                    documents.write(self._trial.pause, pause, durable=False)
                    said = True
            time.sleep(0.002)

    def on_block_end(self, kept: Mapping[str, Any]) -> None:
        """Wait for the last fault's end, and leave hashes of the final state."""
        if self._trial.final_state.exists():
            raise RaykeepError("a drill takes a script with one `raykeep.start`")
        self.between_steps(math.inf)
        states = {name: each.state_dict() for name, each in kept.items()}
        found = self._actors.reports() | {DRIVER: fingerprints_of(states)}
        for each in self._actors.roster.everyone():
            found.setdefault(each.label, {})  # a server has no state, but is a target of faults
        documents.write(self._trial.final_state, FinalState(found))
