"""Exports a Hugging Face model folder from a live model, or from a checkpoint on disk."""

import copy
import math
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch

from raykeep import disk
from raykeep.checkpoint.collective import DefaultGroup
from raykeep.checkpoint.commit import WriteOptions
from raykeep.checkpoint.errors import CheckpointError
from raykeep.checkpoint.flat_shards import FlatShard, flat_shards, has_flat_shards
from raykeep.checkpoint.joint import RankPart, write_and_commit
from raykeep.checkpoint.model_folder import (
    Export,
    Run,
    exported_dtype,
    require_replaceable,
    write_model_folder,
)
from raykeep.checkpoint.node_budget import rank_budget
from raykeep.checkpoint.parts import Placed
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

    Under FSDP or DeepSpeed every rank calls this, and no rank gathers the weights.
    """
    limits = parse_budget(budget), parse_size(shard_size, "the shard size")
    path = Path(path).resolve()
    exported_dtype("float32", dtype)
    wrapped, is_engine = model, hasattr(type(model), "zero_optimization_stage")
    while _is_a_wrapper(model):
        model = model.module
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        raise CheckpointError(f"a {type(model).__name__} has no transformers config to export")
    target = Export(path, partial(_describe, model, tokenizer), dtype, *limits, model)
    if has_flat_shards(outermost := wrapped.module if is_engine else wrapped):
        _export_flat_shards(flat_shards(outermost), target)
        return
    if is_engine and torch.distributed.get_rank():  # below ZeRO-3 each rank has all the weights
        return
    require_replaceable(path)
    state = {key: each for key, each in model.state_dict().items() if torch.is_tensor(each)}
    if any(hasattr(tensor, "device_mesh") for tensor in state.values()):
        _export_sharded(state, target)
        return
    for key, tensor in state.items():
        require_stageable(key, tensor)
    weights = {
        key: TensorSource(tensor, exported_dtype(dtype_name(tensor.dtype), dtype))
        for key, tensor in state.items()
    }
    with rank_budget(target.budget, ranks=1) as size:
        write_model_folder(target, weights, size)


def _is_a_wrapper(model: Any) -> bool:
    """Say whether it wraps the model, as DistributedDataParallel, FSDP1 and DeepSpeed do."""
    config = getattr(model, "__dict__", {}).get("config")
    return not hasattr(config, "save_pretrained") and hasattr(model, "module")


def _describe(model: Any, tokenizer: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    classes = type(getattr(model, "_orig_mod", model)).__mro__  # FSDP puts a subclass in front
    config.architectures = [next(c.__name__ for c in classes if not c.__name__.startswith("FSDP"))]
    # Stored as true, it makes transformers 4 load the model with eager attention.
    if getattr(config, "_attn_implementation_autoset", False):
        config._attn_implementation_autoset = False
    config.save_pretrained(folder)
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.to_json_file(folder / "generation_config.json")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def _export_sharded(state: dict[str, torch.Tensor], export: Export) -> None:
    """Each rank saves its own shards, and the first joins them from the disk."""
    import torch.distributed.checkpoint as dcp

    from raykeep.checkpoint.plugin import StagedWriter

    writer = StagedWriter(export.scratch, export.budget)
    dcp.save(state, storage_writer=writer)  # type: ignore[attr-defined]

    def join(_: object) -> None:
        try:
            export_stored(Checkpoint(export.scratch), None, export)
        finally:
            disk.remove_tree(export.scratch)

    DefaultGroup().agree(lambda: None, join)


def _export_flat_shards(held: dict[str, FlatShard], export: Export) -> None:
    """Do the same for shards of flattened weights, which have their shapes again once joined."""
    ranks, draft = DefaultGroup(), export.scratch
    own = {name: each for name, each in held.items() if each.values.numel()}

    def first_holders(starts: list[dict[str, int]]) -> dict[tuple[str, int], int]:
        require_replaceable(export.path)
        disk.remove_tree(draft)  # of an export that was killed
        draft.parent.mkdir(parents=True, exist_ok=True)
        return {at: r for r in reversed(range(ranks.size)) for at in starts[r].items()}

    def join() -> None:
        checkpoint = Checkpoint(draft)
        arrays = checkpoint.manifest.arrays.items()
        flat = {name: StoredTensor(name, each.dtype, each.shape) for name, each in arrays}
        tensors = {name: flat[name] for name in held if name in flat}
        _write_stored(checkpoint, tensors, {n: each.shape for n, each in held.items()}, export)

    writers = ranks.agree(lambda: {name: each.start for name, each in own.items()}, first_holders)
    own = {name: each for name, each in own.items() if writers[name, each.start] == ranks.rank}
    sources = {name: TensorSource(each.values) for name, each in own.items()}
    placed = {n: Placed((math.prod(e.shape),), (e.start,), ranks.rank) for n, e in own.items()}
    # Durably, though it is temporary, or the whole model would stand in the page cache.
    part = RankPart(sources, placed, {})
    write_and_commit(ranks, draft, part, {}, export.budget, WriteOptions(), join)


def export_stored(checkpoint: Checkpoint, key: str | None, export: Export) -> None:
    tensors = weights_in(checkpoint, key)
    _write_stored(checkpoint, tensors, {name: each.shape for name, each in tensors.items()}, export)


def _write_stored(
    checkpoint: Checkpoint,
    tensors: dict[str, StoredTensor],
    shapes: dict[str, tuple[int, ...]],
    export: Export,
) -> None:
    with rank_budget(export.budget, ranks=1) as size:
        half = max(size // 2, MIB)  # one for reading, and one for writing
        weights = {}
        for name, each in tensors.items():
            source = StoredSource(checkpoint, each, exported_dtype(each.dtype, export.dtype), half)
            weights[name] = Run(source, 0, shapes[name])
        write_model_folder(export, weights, half)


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
