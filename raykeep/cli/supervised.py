"""Prepares a driver's process that a supervisor has started."""

import os
import signal
from collections.abc import Iterable

from raykeep._ray.worker import PRELOAD_VARIABLE


def to_preload(slow_imports: Iterable[str]) -> str:
    own = (
        "raykeep.actor.hosts.kept_host",
        "raykeep.actor.hosts.server_host",
        "raykeep.watchdog.service",
    )
    return " ".join([*own, *slow_imports])


def prepare_to_drive(slow_imports: Iterable[str]) -> None:
    # A handler, since the actors would inherit SIG_IGN.
    signal.signal(signal.SIGHUP, lambda *_: None)
    os.environ.setdefault(PRELOAD_VARIABLE, to_preload(slow_imports))
