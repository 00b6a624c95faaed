"""Saves and loads tensors within a fixed budget of host memory. It needs no Ray."""

from typing import TYPE_CHECKING, Any

from raykeep.checkpoint.errors import CheckpointError
from raykeep.stored_names import exported

if TYPE_CHECKING:
    from raykeep.checkpoint.drafts import drafting, move_in
    from raykeep.checkpoint.exporting import export
    from raykeep.checkpoint.nested import load, save
    from raykeep.checkpoint.plugin import StagedReader, StagedWriter
    from raykeep.checkpoint.spill import spilling

__all__ = [
    "CheckpointError",
    "StagedReader",
    "StagedWriter",
    "drafting",
    "export",
    "load",
    "move_in",
    "save",
    "spilling",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that an actor with no tensors never pays for importing torch."""
    return exported(__name__, __all__, name)
