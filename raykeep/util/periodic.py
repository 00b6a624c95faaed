"""Repeats a task on a background thread, which reports an error and goes on."""

import threading
from collections.abc import Callable

from raykeep.util.log import reporting


class Periodic:
    """Calls `task` every `seconds`, from `start` until `stop`. `name` is for the log."""

    def __init__(self, name: str, seconds: float, task: Callable[[], object]) -> None:
        self._name = name
        self._seconds = seconds
        self._task = task
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._repeat, name=f"raykeep: {name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, timeout: float | None = 2.0) -> None:
        """Start no more calls, and wait up to `timeout` for one that is under way."""
        self._stopped.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _repeat(self) -> None:
        while not self._stopped.wait(self._seconds):
            with reporting(self._name):
                self._task()
