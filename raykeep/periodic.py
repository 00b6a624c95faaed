"""What the driver does now and then beside the training loop, which it never disturbs."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_TIMEOUT = 2.0


@contextmanager
def every(seconds: float, chore: Callable[[], None], name: str) -> Iterator[None]:
    over = threading.Event()

    def repeat() -> None:
        while not over.wait(seconds):
            try:
                chore()
            except Exception:  # a folder or a cluster that fails is the run's to report
                logging.getLogger(__name__).debug("%s failed", name, exc_info=True)

    (thread := threading.Thread(target=repeat, name=f"raykeep-{name}", daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        thread.join(_TIMEOUT)
