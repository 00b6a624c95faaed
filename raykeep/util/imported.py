"""Finds a library that this process has already imported, without importing it.

`sys.modules` lists a module from the moment its import begins, so another thread would find it
there with half of its names missing. Until the import ends it counts as absent here, which is
right: no object of the user's can be of one of its classes yet. To wait for it instead could hold
up Ray's event loop for seconds.
"""

import sys
from typing import Any

_whole: dict[str, Any] = {}  # a walk of the state asks for each object that it meets


def imported(name: str) -> Any:
    """Return the module once it and the packages above it are wholly imported, or else None."""
    module = sys.modules.get(name)
    if module is None or _whole.get(name) is module:
        return module
    package = name.rpartition(".")[0]
    is_under_way = getattr(getattr(module, "__spec__", None), "_initializing", False)
    if is_under_way or (package and imported(package) is None):
        return None
    _whole[name] = module
    return module
