"""Lets the program that runs a job's command amend what raykeep does inside that command.

That program names a module in a variable, which reaches the job through any shell script. A
`sitecustomize` would be lost, with no sign, in each script that sets its own PYTHONPATH.
"""

import importlib
import os
from typing import Literal, TypeVar

T = TypeVar("T")
VARIABLE = "RAYKEEP_PLUGIN"


def amended(name: Literal["alert_urls", "launch_plan", "run_hooks"], value: T, *more: object) -> T:
    """Return what the module's function of that name makes of `value`. With no module, `value`."""
    if module := os.environ.get(VARIABLE):
        value = getattr(importlib.import_module(module), name)(value, *more)
    return value
