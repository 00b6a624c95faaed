"""The driver of `raykeep run`, which its supervisor starts with the config on standard input."""

import os
import pickle
import signal
import sys
from importlib import import_module
from typing import Any

from raykeep.cli.main import reporting
from raykeep.job.ray_worker import PRELOAD_VARIABLE
from raykeep.probe import readings

# Seconds of each start of a recipe's actor.
HEAVY_MODULES = (
    "raykeep.actor.shell raykeep.watch.watchdog raykeep.recipes.grpo.rollout "
    "transformers.modeling_utils transformers.generation.utils transformers.modeling_layers "
    "transformers.models.auto.modeling_auto transformers.models.auto.tokenization_auto"
)


def drive(config: Any) -> int:
    # A handler, since the actors would inherit SIG_IGN.
    signal.signal(signal.SIGHUP, lambda *_: None)
    if not readings.gpus():  # forking after these imports has not been tried beside a GPU
        os.environ.setdefault(PRELOAD_VARIABLE, HEAVY_MODULES)
    import_module(f"raykeep.recipes.{config.recipe}.loop").train(config)
    return 0


if __name__ == "__main__":
    sys.exit(reporting(lambda: drive(pickle.load(sys.stdin.buffer))))
