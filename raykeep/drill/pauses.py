"""Pauses the driver between steps for the drill, and leaves hashes of the final state."""

import math
import os
import time
from collections.abc import Mapping
from typing import Any

from raykeep.drill.folder import FinalState, Pause, Permission, TrialFolder
from raykeep.driver.actors.actor_manager import ActorManager
from raykeep.driver.hooks.base import RunHook
from raykeep.errors import RaykeepError
from raykeep.state.full_hashes import fingerprints_of
from raykeep.store import documents
from raykeep.store.folder import DRIVER
from raykeep.util import disk
from raykeep.util.log import ignoring


class Pauses(RunHook):
    def __init__(self, trial: TrialFolder, actors: ActorManager, raylet: int | None) -> None:
        self._trial, self._actors, self._raylet = trial, actors, raylet

    def between_steps(self, finished: float) -> None:
        """Wait until the drill permits the next step, so that it can hit even a very short one."""
        said, path = False, self._trial.permission
        while (permission := documents.read(Permission, path)) and permission.step < finished:
            if not said:
                pause = documents.encode(Pause(finished, os.getpid(), self._raylet))
                with ignoring(OSError):  # the drill has filled the disk, and will clear it
                    disk.replace_file(self._trial.pause, pause, durable=False)
                    said = True
            time.sleep(0.002)

    def on_block_end(self, kept: Mapping[str, Any]) -> None:
        if self._trial.final_state.exists():
            raise RaykeepError("a drill takes a script with one `raykeep.start`")
        self.between_steps(math.inf)
        states = {name: each.state_dict() for name, each in kept.items()}
        actors = {label: found or {} for label, found in self._actors.reports().items()}
        everyone = actors | {DRIVER: fingerprints_of(states)}
        documents.write(self._trial.final_state, FinalState(everyone))
