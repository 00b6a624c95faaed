"""Prints one short notice for each incident, warning, or wait for a node."""

from collections.abc import Callable
from pathlib import Path

from raykeep.driver.hooks.background import PeriodicCallback
from raykeep.errors import RaykeepError
from raykeep.store import documents
from raykeep.store.actor_records import Waits, waits_path
from raykeep.store.folder import RunFolder
from raykeep.store.incidents import incident_paths, read_incidents
from raykeep.store.states import IncidentOutcome
from raykeep.store.warnings import alert_paths, read_alerts
from raykeep.util.log import ignored

_POLL_SECONDS = 0.25


class Notices(PeriodicCallback):
    def __init__(self, folder: RunFolder, launch: int, say: Callable[[str], None]) -> None:
        super().__init__("printing notices", _POLL_SECONDS)
        self._folder = folder
        self._launch = launch
        self._say = say
        self._printed: set[Path] = set()
        self._waits_printed: dict[str, tuple[float, str]] = {}

    def tick(self) -> None:
        # The user learns of a lost actor from ActorLost.
        self._print_news(skip=(IncidentOutcome.RECOVERING, IncidentOutcome.LOST))
        self._print_waits()

    def on_shutdown(self, *, loss_was_raised: bool) -> None:
        self._periodic.stop(timeout=None)
        self._print_news(skip=(IncidentOutcome.LOST,) if loss_was_raised else ())

    def _print_waits(self) -> None:
        waits = documents.read(Waits, waits_path(self._folder, self._launch))
        if waits is None:
            return
        for name, reason in waits.reasons.items():
            if self._waits_printed.get(name) != (wait := (waits.since[name], reason)):
                self._waits_printed[name] = wait
                self._say(
                    f"{name} is waiting for {reason}. The run goes on when there is one, "
                    f"and otherwise stops, resumable, after {waits.timeout:g} s"
                )

    def _print_news(self, skip: tuple[IncidentOutcome, ...]) -> None:
        try:
            paths = set(incident_paths(self._folder, self._launch)) - self._printed
            news = [(each, path) for path in paths for each in read_incidents([path])]
            new_alerts = set(alert_paths(self._folder, self._launch)) - self._printed
            alerts = read_alerts(list(new_alerts))
        except (OSError, RaykeepError) as error:  # the run itself reports a folder that fails
            ignored(error)
            return
        self._printed |= new_alerts
        for alert in alerts:
            self._say(f"warning: {alert.text}")
        for incident, path in sorted(news, key=lambda pair: pair[0].time):
            if incident.outcome not in skip:
                self._printed.add(path)
                self._say(incident.report())
