"""Lets an actor and its engine's processes each know of the other's death."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future

import psutil

from raykeep.util.log import ignoring


def first_dead(processes: Sequence[psutil.Process]) -> psutil.Process | None:
    for process in processes:
        with ignoring(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                continue
        return process
    return None


def on_death(processes: Sequence[psutil.Process]) -> Future[None]:
    """Return a future that is done when any of these dies. It polls, as pidfds may be missing."""
    death: Future[None] = Future()

    def watch() -> None:
        while first_dead(processes) is None:
            time.sleep(0.5)
        death.set_result(None)

    threading.Thread(target=watch, daemon=True).start()
    return death
