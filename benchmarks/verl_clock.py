"""A plug-in for verl that notes when each step ends, and can hold the job there for its turn."""

import os
import threading
import time
from pathlib import Path

from verl.utils.tracking import Tracking

FOLDER = Path(os.environ["FAULTS"])
log = Tracking.log


def watch(path, appeared):
    while not path.exists():
        time.sleep(0.02)
    appeared.set()


def log_and_wait(tracking, data, step, **others):
    log(tracking, data, step, **others)
    ended = time.time()
    (FOLDER / f"ended-{step}").touch()
    if "IN_TURN" in os.environ:
        turn = threading.Event()
        threading.Thread(target=watch, args=(FOLDER / f"go-{step}", turn), daemon=True).start()
        turn.wait(3600)  # with a timeout, so that raykeep does not take it for a hang
    with (FOLDER / "clock").open("a") as file:
        print(step, ended, time.time(), file=file)


Tracking.log = log_and_wait
