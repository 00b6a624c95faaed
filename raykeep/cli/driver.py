"""Runs the driver of `raykeep run`. Its supervisor gives it the config on standard input."""

import os
import pickle
import signal
import sys
from typing import Any

from raykeep._ray.worker import PRELOAD_VARIABLE
from raykeep.cli.main import run_command
from raykeep.probe import readings
from raykeep.recipes import registry

HEAVY_MODULES = " ".join(
    [
        "raykeep.actor.server",
        "raykeep.serving.host",
        "raykeep.watchdog.service",
        *registry.SLOW_IMPORTS,
    ]
)


def drive(config: Any) -> int:
    # A handler, since the actors would inherit SIG_IGN.
    signal.signal(signal.SIGHUP, lambda *_: None)
    if not readings.gpus():  # forking after these imports has not been tried beside a GPU
        os.environ.setdefault(PRELOAD_VARIABLE, HEAVY_MODULES)
    registry.train(config)
    return 0


if __name__ == "__main__":
    sys.exit(run_command(lambda: drive(pickle.load(sys.stdin.buffer))))
