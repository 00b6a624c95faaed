"""Records when each step began and ended, for the panel."""

import time
from collections.abc import Mapping
from typing import Any

from raykeep.context import Launch
from raykeep.driver.hooks.base import Loop, RunHook
from raykeep.store.timings import add_step_time


class StepTimes(RunHook):
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._began = 0.0

    def between_steps(self, finished: int) -> None:
        self._began = self._began or time.time()  # a later step begins where the last one ended

    def after_step(self, loop: Loop, finished: int, row: Mapping[str, Any]) -> None:
        began, self._began = self._began, time.time()
        add_step_time(self._launch.folder, self._launch.number, finished - 1, began, self._began)
