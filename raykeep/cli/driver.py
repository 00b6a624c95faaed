"""The driver of `raykeep run`, which its supervisor starts with the config on standard input."""

import pickle
import signal
import sys
from importlib import import_module
from typing import Any

from raykeep.cli.main import reporting


def drive(config: Any) -> int:
    # A handler, since the actors would inherit SIG_IGN.
    signal.signal(signal.SIGHUP, lambda *_: None)
    import_module(f"raykeep.recipes.{config.recipe}.loop").train(config)
    return 0


if __name__ == "__main__":
    sys.exit(reporting(lambda: drive(pickle.load(sys.stdin.buffer))))
