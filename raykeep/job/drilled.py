"""The driver under `raykeep drill`: it waits for leave to go on, and leaves its last state."""

import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from raykeep import disk
from raykeep.actor.prints import prints_of
from raykeep.errors import RaykeepError
from raykeep.job.roster import Roster
from raykeep.store import documents
from raykeep.store.drill import Endstate, Halt, Leave, TrialFolder
from raykeep.store.folder import DRIVER


class Drilled:
    def __init__(self, trial: TrialFolder, roster: Roster, raylet: int | None) -> None:
        self._trial, self._roster, self._raylet = trial, roster, raylet

    def before(self, step: float) -> None:
        said = False
        while (leave := documents.read(Leave, self._trial.leave)) and leave.step < step:
            if not said:
                halt = documents.encode(Halt(step, os.getpid(), self._raylet))
                with suppress(OSError):  # the drill has filled the disk, and will clear it
                    disk.replace_file(self._trial.halt, halt, durable=False)
                    said = True
            time.sleep(0.002)

    def finish(self, kept: Mapping[str, Any]) -> None:
        if self._trial.endstate.exists():
            raise RaykeepError("a drill takes a script with one `raykeep.start`")
        self.before(math.inf)
        states = {name: each.state_dict() for name, each in kept.items()}
        everyone = self._roster.prints() | {DRIVER: prints_of(states)}
        documents.write(self._trial.endstate, Endstate(everyone))
