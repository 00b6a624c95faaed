"""Saves and loads tensors within a fixed budget of host memory. It needs no Ray."""

import importlib
from typing import TYPE_CHECKING, Any

from raykeep.checkpoint.errors import CheckpointError

if TYPE_CHECKING:
    from raykeep.checkpoint.exporting import export
    from raykeep.checkpoint.nested import load, save
    from raykeep.checkpoint.plugin import StagedReader, StagedWriter

__all__ = ["CheckpointError", "StagedReader", "StagedWriter", "export", "load", "save"]

# Imported on first use, so that an actor with no tensors never pays for importing torch.
_MODULES = {
    "export": "exporting",
    "save": "nested",
    "load": "nested",
    "StagedWriter": "plugin",
    "StagedReader": "plugin",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
