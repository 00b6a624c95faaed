"""A plug-in for verl that notes when each step ends, and can hold the job there for its turn."""

import os
import time
from pathlib import Path

from verl.utils.tracking import Tracking

FOLDER = Path(os.environ["FAULTS"])
log = Tracking.log


def log_and_wait(tracking, data, step, **others):
    log(tracking, data, step, **others)
    ended = time.time()
    (FOLDER / f"ended-{step}").touch()
    while "IN_TURN" in os.environ and not (FOLDER / f"go-{step}").exists():
        time.sleep(0.02)
    with (FOLDER / "clock").open("a") as file:
        print(step, ended, time.time(), file=file)


Tracking.log = log_and_wait
