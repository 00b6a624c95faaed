"""Runs the driver of `raykeep run`. Its supervisor gives it the config on standard input."""

import pickle
import sys
from dataclasses import asdict
from typing import Any

from raykeep.cli.exiting import run_command
from raykeep.cli.supervised import prepare_to_drive, to_preload
from raykeep.recipes import registry
from raykeep.redaction import known

HEAVY_MODULES = to_preload(registry.SLOW_IMPORTS)


def drive(config: Any) -> int:
    known.learn(asdict(config))  # `raykeep.start` is given only the fixed settings
    prepare_to_drive(registry.SLOW_IMPORTS)
    registry.train(config)
    return 0


def _given_config() -> Any:
    registry.config_class(pickle.load(sys.stdin.buffer))  # so that its class can be unpickled
    return pickle.load(sys.stdin.buffer)


if __name__ == "__main__":
    sys.exit(run_command(lambda: drive(_given_config())))
