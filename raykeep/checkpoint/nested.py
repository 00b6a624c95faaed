"""Saves and loads a nested state in one process."""

import os
from pathlib import Path
from typing import Any

from raykeep.checkpoint.commit import write_checkpoint
from raykeep.checkpoint.errors import CheckpointError
from raykeep.checkpoint.filling import fill
from raykeep.checkpoint.node_budget import rank_budget
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.staging import DEFAULT_BUDGET, parse_budget
from raykeep.checkpoint.tree import Flattened, Node


def save(state: Any, path: str | os.PathLike[str], budget: int | str = DEFAULT_BUDGET) -> None:
    """Save `state` to the folder `path`, using at most `budget` bytes of host memory.

    The state is any nest of dicts, lists, tensors, plain values and objects with a `state_dict`.
    On return the checkpoint is durable. After a failure or a kill, `path` is as it was before.
    """
    size, flat = parse_budget(budget), Flattened(state)
    write_checkpoint(Path(path), flat.sources, flat.layout(), size)


def load(state: Any, path: str | os.PathLike[str], budget: int | str = DEFAULT_BUDGET) -> Any:
    """Load the checkpoint at `path` into `state`, in place, and return it.

    Only the top-level keys of `state` are loaded; an empty dict gets them all. A wrong shape or
    a missing key is refused before anything changes.
    """
    with rank_budget(parse_budget(budget)) as size:
        checkpoint = Checkpoint(Path(path))
        return fill(checkpoint, tree_in(checkpoint), state, size)


def tree_in(checkpoint: Checkpoint) -> Node:
    if "tree" not in checkpoint.manifest.layout:
        raise CheckpointError(f"{checkpoint.folder} is an actor's checkpoint; its run restores it")
    return checkpoint.manifest.layout["tree"]
