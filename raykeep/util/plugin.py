"""Lets the program that runs a job's command amend what raykeep does inside that command.

That program names a package in a variable, which reaches the job through any shell script. A
`sitecustomize` would be lost, with no sign, in each script that sets its own PYTHONPATH.
"""

import os
import pkgutil
from typing import TypeVar

T = TypeVar("T")
VARIABLE = "RAYKEEP_PLUGIN"


def amended(name: str, value: T, *more: object) -> T:
    """Return what the package's `module:function` makes of `value`. With no package, `value`."""
    if package := os.environ.get(VARIABLE):
        value = pkgutil.resolve_name(f"{package}.{name}")(value, *more)
    return value
