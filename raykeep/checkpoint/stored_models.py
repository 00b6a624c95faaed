"""Finds a model's weights by their names in a checkpoint, and joins flat shards of them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from raykeep.checkpoint.errors import CheckpointError
from raykeep.checkpoint.manifest import read_manifest
from raykeep.checkpoint.model_folder import Joined
from raykeep.checkpoint.model_notes import ModelNote, note_at
from raykeep.checkpoint.parts import part_name
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.staging import Source
from raykeep.checkpoint.stored import StoredSource, StoredTensor, stored_tensors
from raykeep.checkpoint.tree import KeyPath
from raykeep.checkpoint.wrappers import by_plain_names

_SIGNS_OF_FLAT_SHARDS = "flat_param", "ds_tensor"  # in the names of an actor's arrays


@dataclass(frozen=True)
class FlatWeight:
    """A weight that ZeRO-3 or FSDP1 has cut up. `runs` are by their first element's index."""

    shape: tuple[int, ...]
    runs: dict[int, StoredTensor]

    @property
    def dtype(self) -> str:
        return next(iter(self.runs.values())).dtype


Weight = StoredTensor | FlatWeight


@dataclass(frozen=True)
class StoredModel:
    checkpoint: Checkpoint
    weights: dict[str, Weight]  # by their names without wrappers
    note: ModelNote

    def source(self, name: str, dtype: str, budget: int) -> Source:
        if isinstance(weight := self.weights[name], StoredTensor):
            return StoredSource(self.checkpoint, weight, dtype, budget)
        runs = {
            at: StoredSource(self.checkpoint, e, dtype, budget) for at, e in weight.runs.items()
        }
        return Joined(runs, dtype, weight.shape)


def model_in(checkpoint: Checkpoint, key: str | None) -> StoredModel:
    """Return the module or state dict at `key`. By default that is `model`, or the only one."""
    groups: dict[str, dict[str, Weight]] = {}
    found: list[tuple[KeyPath, Weight]] = [*stored_tensors(checkpoint).items()]
    found += _flat_weights(checkpoint)
    for path, weight in found:
        if path:
            groups.setdefault(".".join(map(str, path[:-1])), {})[str(path[-1])] = weight
    if key is None and (
        "model" in groups or "model" in checkpoint.manifest.layout.get("models", ())
    ):
        key = "model"
    if key not in groups:
        _require_named_shards(checkpoint)
    key = _obvious_key(groups) if key is None else key
    if key is None or not (weights := _below(groups, key)):
        largest = sorted(groups, key=lambda name: -len(groups[name]))[:5]
        way = f"name one with --key: {', '.join(map(repr, largest))}" if groups else "it has none"
        wanted = "one obvious set of weights" if key is None else f"weights at {key!r}"
        raise CheckpointError(f"{checkpoint.folder} does not hold {wanted}; {way}")
    for name, weight in weights.items():
        if isinstance(weight, FlatWeight) and not _is_whole(weight):
            raise CheckpointError(f"the ranks' shards in {checkpoint.folder} do not fill {name}")
    return StoredModel(checkpoint, weights, note_at(checkpoint.manifest.layout, key))


def _flat_weights(checkpoint: Checkpoint) -> Iterator[tuple[tuple[str, ...], FlatWeight]]:
    layout, arrays = checkpoint.manifest.layout, checkpoint.manifest.arrays
    found: dict[tuple[str, ...], FlatWeight] = {}
    for rank in range(layout.get("parts", 1)) if layout.get("shards") else ():
        own = read_manifest(checkpoint.folder / part_name(rank)).layout if rank else layout
        for path, shape, start, place in own["shards"]:
            weight = found.setdefault(tuple(path), FlatWeight(tuple(shape), {}))
            if place is not None:
                key, dtype, offset, size, stride = place
                key = f"{key}@{rank}" if f"{key}@{rank}" in arrays else key  # or it equals rank 0's
                weight.runs.setdefault(
                    start, StoredTensor(key, dtype, tuple(size), offset, tuple(stride or ()))
                )
    yield from ((path, weight) for path, weight in found.items() if math.prod(weight.shape))


def _is_whole(weight: FlatWeight) -> bool:
    stops = [start + run.shape[0] for start, run in sorted(weight.runs.items())]
    return [0, *stops] == [*sorted(weight.runs), math.prod(weight.shape)]


def _require_named_shards(checkpoint: Checkpoint) -> None:
    """Refuse to take another model for one that an actor's checkpoint has only as flat shards."""
    layout = checkpoint.manifest.layout
    blocks = () if "shards" in layout else layout.get("blocks", ())
    if any(sign in name for name in blocks for sign in _SIGNS_OF_FLAT_SHARDS):
        step = layout["step"]
        raise CheckpointError(
            f"an earlier raykeep wrote {checkpoint.folder}, and did not name the weights in its "
            f"ZeRO-3 or FSDP1 shards. Resume the run, or a fork of its step {step}, with a total "
            f"of {step} steps: `raykeep verl` then writes model/, and a script can call "
            "checkpoint.export after its loop. The snapshots of later steps can be exported"
        )


def _obvious_key(groups: Mapping[str, Mapping[str, Weight]]) -> str | None:
    distinct: dict[str, list[Weight]] = {}  # an engine and the model in it are one
    for key in sorted(groups, key=lambda key: not key.endswith(".model")):
        if (weights := list(groups[key].values())) not in distinct.values():
            distinct[key] = weights
    if not distinct:
        return None
    first, *others = distinct
    is_alone = not any(_endings(groups[first]) & _endings(groups[key]) for key in others)
    return first if not others or (first.endswith(".model") and is_alone) else None


def _endings(weights: Mapping[str, Weight]) -> set[str]:
    """Two models, such as a policy and its reference, have some of these in common."""
    return {name.rpartition(".")[2] for name in weights}


def _below(groups: Mapping[str, Mapping[str, Weight]], key: str) -> dict[str, Weight]:
    """Return the weights at a key, which may go on into a module, to one of its children."""
    group = max(
        (g for g in groups if not g or f"{key}.".startswith(f"{g}.")), key=len, default=None
    )
    weights = by_plain_names(groups[group]) if group is not None else {}
    for child in filter(None, key.removeprefix(group or "").split(".")):
        below = {n: each for n, each in weights.items() if n.startswith(f"{child}.")}
        weights = by_plain_names({n.partition(".")[2]: each for n, each in below.items()})
    return weights
