"""Says what the driver has been waiting for, when a step's end or a save takes long."""

from collections.abc import Collection

from raykeep.actor.waits import warn
from raykeep.context import Launch
from raykeep.errors import RaykeepError
from raykeep.log import ignoring
from raykeep.store.folder import DRIVER
from raykeep.store.status import read_current_status

_NAMED = 3


class WaitReporter:
    """It says each thing once in a launch, as a script may wait for a long call at every step."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._said: set[str] = set()

    def report(self, what: str, waits_for: str) -> None:
        if waits_for not in self._said:
            self._said.add(waits_for)
            warn(self._launch, DRIVER, f"{what} waits for {waits_for}")

    def report_busy(self, what: str, labels: Collection[str]) -> None:
        """Name the calls in flight of these actors. One that is recovering has its own notice."""
        with ignoring(OSError, RaykeepError):
            actors = read_current_status(self._launch.folder)["actors"]
            busy = [
                f"{a['name']} {a['doing']}" for a in actors if a["doing"] and a["name"] in labels
            ]
            if busy:
                self.report(what, ", ".join(busy[:_NAMED]) + " and others" * (len(busy) > _NAMED))
