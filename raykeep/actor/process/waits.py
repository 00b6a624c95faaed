"""Records an actor's warnings, and picks the waits that are worth one."""

from collections.abc import Hashable
from typing import Any

from raykeep.context import Launch
from raykeep.store.warnings import write_warning_once
from raykeep.util.log import reporting


def warn(launch: Launch, actor: str, text: str, kind: str = "waiting", **more: Any) -> None:
    with reporting("recording a warning"):
        launch.warn(actor, kind, text, **more)


def warn_once(launch: Launch, actor: str, text: str, kind: str) -> None:
    with reporting("recording a warning"):
        write_warning_once(launch.folder, launch.number, actor, kind, text)


def seconds_to_warn(launch: Launch, call_timeout: float | None) -> float:
    """Return the seconds after which a wait is reported, which is before `call_timeout` ends it."""
    return min(launch.timeouts.overdue, (call_timeout or float("inf")) / 2)


class ReportedWaits:
    """Picks the waits to report: the first of a kind, and one twice as long as the last reported.

    So a slow save is no warning at every step, and does not silence a later one that hangs.
    """

    def __init__(self) -> None:
        self._last: dict[Hashable, tuple[object, float]] = {}

    def is_news(self, kind: Hashable, wait: object, seconds: float) -> bool:
        """Note that `wait` has lasted `seconds` so far. True at most once for each wait."""
        last, lasted = self._last.get(kind, (None, 0.0))
        if wait is not last and seconds < 2 * lasted:
            return False
        self._last[kind] = wait, seconds
        return wait is not last
