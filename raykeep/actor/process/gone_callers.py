"""Forgets the callers whose processes have ended, which can never ask for an outcome again."""

import time
from collections.abc import Callable

from raykeep._ray import gcs
from raykeep.calls.messages import worker_of
from raykeep.util.log import ignoring

_SECONDS_BETWEEN_LOOKS = 5.0


class GoneCallers:
    """It runs on the user's thread, but for `add`. Each of `forgetters` gets those now gone."""

    def __init__(self) -> None:
        self.forgetters: dict[str, Callable[[set[str]], object]] = {}
        self._callers: dict[str, str] = {}  # that are Ray workers, with their ids
        self._looked_at = 0.0

    def add(self, caller: str) -> None:
        if caller not in self._callers and (worker := worker_of(caller)):
            self._callers[caller] = worker

    def look(self, *, now: bool = False) -> None:
        """Ask Ray of each caller. Unless it is to be `now`, only every few seconds."""
        if not now and time.monotonic() < self._looked_at + _SECONDS_BETWEEN_LOOKS:
            return
        gone, self._looked_at = set(), time.monotonic()
        with ignoring(Exception):  # the next look will do
            for caller, worker in list(self._callers.items()):
                if gcs.worker_exit(worker) is not None:
                    gone.add(caller)
                    del self._callers[caller]
        for forget in self.forgetters.values() if gone else ():
            forget(gone)
