"""One short notice for each incident, warning or wait, in place of Ray's own messages."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from raykeep._ray import private
from raykeep.errors import RaykeepError
from raykeep.store import documents
from raykeep.store.actor_records import Waits, waits_path
from raykeep.store.folder import RunFolder
from raykeep.store.incidents import incident_paths, read_incidents
from raykeep.store.warnings import alert_paths, read_alerts

_POLL_SECONDS = 0.25
_RAYS_DEATH_MESSAGES = re.compile(
    r"A worker died or was killed while executing a task"
    r"|There are infinite retries remaining"
    r"|Workers \(tasks / actors\) killed due to memory pressure"
    r"|Refer to the documentation on how to address the out of memory issue"
    r"|has been marked dead because the detector"
    r"|Raylet is terminated"
)
# Torch's remark on what actor/rendezvous.py does on purpose.
_NO_REVERSE_DNS = "[c10d] The hostname of the client socket cannot be retrieved"


class Notices:
    def __init__(self, folder: RunFolder, launch: int, say: Callable[[str], None]) -> None:
        self._folder = folder
        self._launch = launch
        self._say = say
        self._told: set[Path] = set()
        self._waits_told: dict[str, tuple[float, str]] = {}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="raykeep-notices", daemon=True)
        self._thread.start()

    def close(self, *, loss_was_raised: bool) -> None:
        self._stop.set()
        self._thread.join()
        self._tell(skip=("lost",) if loss_was_raised else ())

    def _watch(self) -> None:
        while not self._stop.wait(_POLL_SECONDS):
            # A lost actor's story reaches the user as ActorLost.
            self._tell(skip=("recovering", "lost"))
            with suppress(OSError, RaykeepError):
                self._tell_waits()

    def _tell_waits(self) -> None:
        waits = documents.read(Waits, waits_path(self._folder, self._launch))
        if waits is None:
            return
        for name, reason in waits.reasons.items():
            if self._waits_told.get(name) != (wait := (waits.since[name], reason)):
                self._waits_told[name] = wait
                self._say(
                    f"{name} is waiting for {reason}. The run goes on when there is one, "
                    f"and otherwise stops, resumable, after {waits.timeout:g} s"
                )

    def _tell(self, skip: tuple[str, ...]) -> None:
        try:
            paths = set(incident_paths(self._folder, self._launch)) - self._told
            news = [(each, path) for path in paths for each in read_incidents([path])]
            new_alerts = set(alert_paths(self._folder, self._launch)) - self._told
            alerts = read_alerts(list(new_alerts))
        except (OSError, RaykeepError):  # the run itself reports a folder that fails
            return
        self._told |= new_alerts
        for alert in alerts:
            self._say(f"warning: {alert.text}")
        for incident, path in sorted(news, key=lambda pair: pair[0].time):
            if incident.outcome not in skip:
                self._told.add(path)
                self._say(incident.report())


@contextmanager
def without_rays_death_messages() -> Iterator[None]:
    """Ray has no setting for this. They stay in its logs, and in the errors of plain actors."""
    with ExitStack() as stack:
        # Ahead of the deduplicators, which hold lines back and would print them after the run.
        for each in private.DEDUPLICATORS:
            stack.enter_context(each.replaced(lambda deduplicate: partial(_rest, deduplicate)))
        yield


def _rest(deduplicate: Callable[[dict[str, Any]], Any], batch: dict[str, Any]) -> Any:
    if batch.get("pid") == "raylet":
        lines = [s for s in batch["lines"] if s.strip() and not _RAYS_DEATH_MESSAGES.search(s)]
    else:
        lines = [s for s in batch["lines"] if _NO_REVERSE_DNS not in s]
    return deduplicate(batch | {"lines": lines})
