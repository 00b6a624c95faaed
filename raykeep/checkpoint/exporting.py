"""Exports a Hugging Face model folder from a live model, or from a checkpoint on disk."""

import copy
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from raykeep import disk
from raykeep.checkpoint.errors import CheckpointError
from raykeep.checkpoint.model_folder import exported_dtype, require_replaceable, write_model_folder
from raykeep.checkpoint.node_budget import rank_budget
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.staging import (
    DEFAULT_BUDGET,
    DEFAULT_SHARD_SIZE,
    MIB,
    parse_budget,
    parse_size,
)
from raykeep.checkpoint.stored import StoredSource, StoredTensor, stored_tensors
from raykeep.checkpoint.tensors import TensorSource, dtype_name, require_stageable


def export(
    model: Any,
    path: str | os.PathLike[str],
    tokenizer: Any = None,
    *,
    dtype: torch.dtype | str | None = None,
    budget: int | str = DEFAULT_BUDGET,
    shard_size: int | str = DEFAULT_SHARD_SIZE,
) -> None:
    """Write a transformers model to a folder that `from_pretrained` opens, within `budget`.

    If its weights are DTensors, every rank calls this, and no rank gathers them.
    """
    limits = parse_budget(budget), parse_size(shard_size, "the shard size")
    path = Path(path).resolve()
    exported_dtype("float32", dtype)
    require_replaceable(path)
    while not hasattr(model, "config") and hasattr(model, "module"):
        model = model.module
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        raise CheckpointError(f"a {type(model).__name__} has no transformers config to export")
    add_files = partial(_describe, model, tokenizer)
    state = {key: each for key, each in model.state_dict().items() if torch.is_tensor(each)}
    if any(hasattr(tensor, "device_mesh") for tensor in state.values()):
        _export_sharded(state, path, add_files, dtype, *limits)
        return
    for key, tensor in state.items():
        require_stageable(key, tensor)
    weights = {
        key: TensorSource(tensor, exported_dtype(dtype_name(tensor.dtype), dtype))
        for key, tensor in state.items()
    }
    with rank_budget(limits[0], ranks=1) as size:
        write_model_folder(path, weights, add_files, size, limits[1])


def _describe(model: Any, tokenizer: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    classes = type(getattr(model, "_orig_mod", model)).__mro__  # FSDP puts a subclass in front
    config.architectures = [next(c.__name__ for c in classes if not c.__name__.startswith("FSDP"))]
    config.save_pretrained(folder)
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.to_json_file(folder / "generation_config.json")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def _export_sharded(
    state: dict[str, torch.Tensor],
    path: Path,
    add_files: Callable[[Path], object],
    dtype: object,
    budget: int,
    shard_size: int,
) -> None:
    """Each rank saves its own shards, and the first joins them from the disk."""
    import torch.distributed.checkpoint as dcp

    from raykeep.checkpoint.plugin import StagedWriter

    shards = path.with_name(f".{path.name}.shards")
    dcp.save(state, storage_writer=StagedWriter(shards, budget))  # type: ignore[attr-defined]
    failure: list[str | None] = [None]
    if torch.distributed.get_rank() == 0:
        try:
            export_stored(Checkpoint(shards), None, path, add_files, dtype, budget, shard_size)
        except Exception as error:  # the other ranks are waiting to hear
            failure = [str(error)]
        disk.remove_tree(shards)
    torch.distributed.broadcast_object_list(failure, src=0)
    if failure[0] is not None:
        raise CheckpointError(failure[0])


def export_stored(
    checkpoint: Checkpoint,
    key: str | None,
    path: Path,
    add_files: Callable[[Path], object],
    dtype: object,
    budget: int,
    shard_size: int,
) -> None:
    tensors = weights_in(checkpoint, key)
    with rank_budget(budget, ranks=1) as size:
        half = max(size // 2, MIB)  # one for reading, and one for writing
        weights = {
            name: StoredSource(checkpoint, each, exported_dtype(each.dtype, dtype), half)
            for name, each in tensors.items()
        }
        write_model_folder(path, weights, add_files, half, shard_size)


def weights_in(checkpoint: Checkpoint, key: str | None) -> dict[str, StoredTensor]:
    """Return the state dict at `key`. By default that is `model`, or else the only one."""
    groups: dict[str, dict[str, StoredTensor]] = {}
    for path, tensor in stored_tensors(checkpoint).items():
        if path:
            groups.setdefault(".".join(map(str, path[:-1])), {})[str(path[-1])] = tensor
    if key is None:
        named = [name for name in groups if name.rpartition(".")[2] == "model"]
        if len(candidates := named or list(groups)) == 1:
            key = candidates[0]
    if key is None or key not in groups:
        largest = sorted(groups, key=lambda name: -len(groups[name]))[:5]
        found = f"name one with --key: {', '.join(map(repr, largest))}" if groups else "it has none"
        wanted = "one obvious set of weights" if key is None else f"weights at {key!r}"
        raise CheckpointError(f"{checkpoint.folder} does not hold {wanted}; {found}")
    return groups[key]
