"""Exports a Hugging Face model folder from a live model, or from a checkpoint on disk."""

import copy
import fcntl
import math
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from raykeep.checkpoint import architecture
from raykeep.checkpoint.adapters import Adapter, adapter_of, folder_of, is_peft_model
from raykeep.checkpoint.collective import DefaultGroup
from raykeep.checkpoint.commit import WriteOptions
from raykeep.checkpoint.errors import CheckpointError
from raykeep.checkpoint.flat_shards import FlatShard, flat_shards, has_flat_shards
from raykeep.checkpoint.joint import RankPart, write_and_commit
from raykeep.checkpoint.model_folder import Export, exported_dtype, write_model_folder
from raykeep.checkpoint.model_notes import ModelNote
from raykeep.checkpoint.node_budget import rank_budget
from raykeep.checkpoint.parts import Placed
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.replacing import require_replaceable
from raykeep.checkpoint.staging import (
    DEFAULT_BUDGET,
    DEFAULT_SHARD_SIZE,
    MIB,
    parse_budget,
    parse_size,
)
from raykeep.checkpoint.stored import StoredTensor
from raykeep.checkpoint.stored_models import FlatWeight, StoredModel, Weight, model_in
from raykeep.checkpoint.tensors import TensorSource, dtype_name, require_stageable
from raykeep.checkpoint.wrappers import by_plain_names, layers_of
from raykeep.util import disk
from raykeep.util.imported import imported
from raykeep.util.log import ignoring

T = TypeVar("T")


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

    Of a peft model it writes the adapter. Under FSDP or DeepSpeed every rank calls this, and no
    rank gathers the weights. It never replaces the folder that the model was loaded from.
    """
    limits = parse_budget(budget), parse_size(shard_size, "the shard size")
    exported_dtype("float32", dtype)
    layers, inner, adapter = layers_of(model), _transformers_model(model), adapter_of(model)
    if adapter and adapter.refusal:
        raise CheckpointError(adapter.refused())
    add_files = partial(_describe, None if adapter else inner, tokenizer)
    origins = _origins(inner, adapter)
    target = Export(Path(path).resolve(), add_files, dtype, *limits, inner, origins, adapter)
    if has_flat_shards(model):
        _export_flat_shards(_chosen(flat_shards(model), target), target)
        return
    is_engine = any(hasattr(type(each), "zero_optimization_stage") for each in layers)
    if is_engine and torch.distributed.get_rank():  # below ZeRO-3 each rank has all the weights
        return
    tensors = {key: each for key, each in layers[-1].state_dict().items() if torch.is_tensor(each)}
    state = _chosen(tensors, target)
    if any(hasattr(tensor, "device_mesh") for tensor in tensors.values()):
        _export_sharded(state, target)
        return
    is_replicated = any(isinstance(e, torch.nn.parallel.DistributedDataParallel) for e in layers)
    with _in_turn(target.path.parent) if is_replicated else nullcontext():
        export_tensors(state, target)


def export_tensors(state: Mapping[str, torch.Tensor], export: Export) -> None:
    for key, tensor in state.items():
        require_stageable(key, tensor)
    weights = {
        key: TensorSource(tensor, exported_dtype(dtype_name(tensor.dtype), export.dtype))
        for key, tensor in state.items()
    }
    with rank_budget(export.budget, ranks=1) as size:
        write_model_folder(export, weights, size)


def _transformers_model(wrapped: Any) -> Any:
    model = layers_of(wrapped)[-1]
    if is_peft_model(model):
        model = layers_of(model.get_base_model())[-1]
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        raise CheckpointError(f"a {type(model).__name__} has no transformers config to export")
    return model


def _origins(model: Any, adapter: Adapter | None) -> list[object]:
    """List the folders that the model, or the run of this process, has started from."""
    found = [getattr(model, "name_or_path", None), model.config.name_or_path]
    found += [adapter.config["base_model_name_or_path"]] if adapter else []
    context = imported("raykeep.context")  # a higher layer, which only a run has imported
    launch = context and context.current_launch()
    info = launch and launch.folder.read_info()
    return found + (info.base_models() if info else [])


def _chosen(state: Mapping[str, T], export: Export) -> dict[str, T]:
    """Return the weights to write, by their names without wrappers, once they are known to load."""
    weights: dict[str, Any] = by_plain_names(state)
    if export.adapter is not None:
        return {name: each for name, each in weights.items() if name in export.adapter.names}
    shapes = {name: tuple(each.shape) for name, each in weights.items()}
    architecture.require_fit(architecture.skeleton_of_model(export.model), shapes)
    return weights


@contextmanager
def _in_turn(folder: Path) -> Iterator[None]:
    """Have replicas write one after another, since any one of them may call alone, or all."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with ignoring(OSError):  # a file system without locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _describe(model: Any, tokenizer: Any, folder: Path) -> None:
    if model is not None:
        config = copy.deepcopy(model.config)
        # FSDP puts a subclass in front.
        cls = next(each for each in type(model).__mro__ if not each.__name__.startswith("FSDP"))
        config.architectures = [cls.__name__]
        # Stored as true, it makes transformers 4 load the model with eager attention.
        if getattr(config, "_attn_implementation_autoset", False):
            config._attn_implementation_autoset = False
        _copy_remote_code(cls, config, folder)
        config.save_pretrained(folder)
        if getattr(model, "generation_config", None) is not None:
            model.generation_config.to_json_file(folder / "generation_config.json")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
        _copy_remote_code(type(tokenizer), None, folder)


def _copy_remote_code(cls: type, config: Any, folder: Path) -> None:
    """Copy the files that `auto_map` may name: the base's, and then those that are in use."""
    if getattr(config, "auto_map", None) and (base := folder_of(config.name_or_path or os.devnull)):
        for path in base.glob("*.py"):
            shutil.copyfile(path, folder / path.name)
    for each in filter(architecture.is_remote_code, (*reversed(cls.__mro__), type(config))):
        save: Callable[..., object] = sys.modules[
            "transformers.dynamic_module_utils"
        ].custom_object_save
        is_registered = each is cls and isinstance(vars(cls).get("_auto_class"), str)
        save(object.__new__(each), folder, config if is_registered else None)


def _export_sharded(state: dict[str, torch.Tensor], export: Export) -> None:
    """Each rank saves its own shards, and the first joins them from the disk."""
    import torch.distributed.checkpoint as dcp

    from raykeep.checkpoint.plugin import StagedWriter

    DefaultGroup().on_rank_zero(lambda: require_replaceable(export.path, export.origins))
    writer = StagedWriter(export.scratch, export.budget)
    dcp.save(state, storage_writer=writer)  # type: ignore[attr-defined]

    def join() -> None:
        try:
            export_stored(model_in(Checkpoint(export.scratch), ""), export)
        finally:
            disk.remove_tree(export.scratch)

    DefaultGroup().on_rank_zero(join)


def _export_flat_shards(held: dict[str, FlatShard], export: Export) -> None:
    """Do the same for shards of flattened weights, which have their shapes again once joined."""
    ranks, draft = DefaultGroup(), export.scratch
    own = {name: each for name, each in held.items() if each.values.numel()}

    def first_holders(starts: list[dict[str, int]]) -> dict[tuple[str, int], int]:
        require_replaceable(export.path, export.origins)
        disk.remove_tree(draft)  # of an export that was killed
        draft.parent.mkdir(parents=True, exist_ok=True)
        return {at: r for r in reversed(range(ranks.size)) for at in starts[r].items()}

    def join() -> None:
        checkpoint = Checkpoint(draft)
        arrays = checkpoint.manifest.arrays.items()
        flat = {name: StoredTensor(name, each.dtype, each.shape) for name, each in arrays}
        if lost := [name for name, e in held.items() if math.prod(e.shape) and name not in flat]:
            raise CheckpointError(f"no rank holds {lost[0]}; is it offloaded?")
        weights: dict[str, Weight] = {
            name: FlatWeight(each.shape, {0: flat[name]})
            for name, each in held.items()
            if name in flat
        }
        export_stored(StoredModel(checkpoint, weights, ModelNote()), export)

    writers = ranks.agree(lambda: {name: each.start for name, each in own.items()}, first_holders)
    own = {name: each for name, each in own.items() if writers[name, each.start] == ranks.rank}
    sources = {name: TensorSource(each.values) for name, each in own.items()}
    placed = {n: Placed((math.prod(e.shape),), (e.start,), ranks.rank) for n, e in own.items()}
    # Durably, though it is temporary, or the whole model would stand in the page cache.
    part = RankPart(sources, placed, {})
    write_and_commit(ranks, draft, part, {}, export.budget, WriteOptions(), join)


def export_stored(model: StoredModel, export: Export) -> None:
    with rank_budget(export.budget, ranks=1) as size:
        half = max(size // 2, MIB)  # one for reading, and one for writing
        weights = {
            name: model.source(name, exported_dtype(each.dtype, export.dtype), half)
            for name, each in model.weights.items()
            if export.adapter is None or name in export.adapter.names
        }
        write_model_folder(export, weights, half)
