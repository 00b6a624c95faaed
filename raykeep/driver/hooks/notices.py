"""Prints one short notice for each incident, warning, or wait for a node."""

from collections.abc import Callable

from raykeep.driver.hooks.base import PeriodicHook
from raykeep.errors import RaykeepError
from raykeep.events.sources import Records
from raykeep.store import documents
from raykeep.store.actor_records import Waits
from raykeep.store.folder import RunFolder
from raykeep.store.incidents import Incident
from raykeep.store.states import IncidentOutcome
from raykeep.util.log import ignoring

_POLL_SECONDS = 0.25


class Notices(PeriodicHook):
    def __init__(self, folder: RunFolder, launch: int, say: Callable[[str], None]) -> None:
        super().__init__("printing notices", _POLL_SECONDS, self.tick)
        self._folder = folder
        self._launch = launch
        self._say = say
        self._records = Records(launch)
        self._waits_printed: dict[str, tuple[float, str]] = {}

    def tick(self) -> None:
        # The user learns of a lost actor from ActorLost.
        self._print_news(not_yet=(IncidentOutcome.RECOVERING, IncidentOutcome.LOST))
        self._print_waits()

    def on_shutdown(self, *, loss_was_raised: bool) -> None:
        self._periodic.stop(timeout=None)
        self._print_news(not_yet=(IncidentOutcome.LOST,) if loss_was_raised else ())

    def _print_waits(self) -> None:
        waits = documents.read(Waits, self._folder.watch(self._launch).waits)
        if waits is None:
            return
        for name, reason in waits.reasons.items():
            if self._waits_printed.get(name) != (wait := (waits.since[name], reason)):
                self._waits_printed[name] = wait
                self._say(
                    f"{name} is waiting for {reason}. The run goes on when there is one, "
                    f"and otherwise stops, resumable, after {waits.timeout:g} s"
                )

    def _print_news(self, not_yet: tuple[IncidentOutcome, ...]) -> None:
        with ignoring(OSError, RaykeepError):  # the run itself reports a folder that fails
            for _, each in self._records.news(self._folder, not_yet=not_yet):
                self._say(each.report() if isinstance(each, Incident) else f"warning: {each.text}")
