"""Finds a library that this process has already imported, without importing it.

`sys.modules` lists a module from the moment its import begins, so another thread would find it
there with half of its names missing. Until the import ends it counts as absent here, which is
right: no object of the user's can be of one of its classes yet. To wait for it instead could hold
up Ray's event loop for seconds.
"""

import sys
from typing import Any


def imported(name: str) -> Any:
    """Return the module once it and the packages above it are wholly imported, or else None."""
    module = sys.modules.get(name)
    if module is None or getattr(getattr(module, "__spec__", None), "_initializing", False):
        return None
    package = name.rpartition(".")[0]
    return None if package and imported(package) is None else module
