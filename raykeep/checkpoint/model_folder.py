"""Writes a standard Hugging Face model folder, or one of peft's, within a budget."""

import json
import os
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raykeep.checkpoint import dtypes, manifest
from raykeep.checkpoint.adapters import Adapter
from raykeep.checkpoint.commit import Draft, whole_arrays
from raykeep.checkpoint.errors import CheckpointError
from raykeep.checkpoint.manifest import SEGMENT, Manifest
from raykeep.checkpoint.replacing import require_replaceable
from raykeep.checkpoint.reuse import segment_sums
from raykeep.checkpoint.staging import Buffer, Source
from raykeep.checkpoint.writer import size_of, split_into_shards, write_shards
from raykeep.util import disk

FLOATS = ("float16", "bfloat16", "float32", "float64")
_HEADS = ("lm_head.weight", "embed_out.weight")
_Shards = dict[str, dict[str, Source]]  # by file


def exported_dtype(own: str, asked: object) -> str:
    """Choose a tensor's dtype. Integers, and floats that are already quantised, keep theirs."""
    name = own if asked is None else str(asked).removeprefix("torch.")
    if asked is not None and name not in FLOATS:
        raise CheckpointError(f"the dtype {name!r} is not one of {', '.join(FLOATS)}")
    return name if own in FLOATS else own


@dataclass(frozen=True)
class Export:
    """A model folder that is to be written."""

    path: Path
    add_files: Callable[[Path], object]  # puts the config and the tokenizer in the given folder
    dtype: object
    budget: int
    shard_size: int
    model: Any = None  # of transformers, with or without weights; it says what they are called
    origins: Sequence[object] = ()  # the models that it must not replace
    adapter: Adapter | None = None  # with one, only that is written

    @property
    def scratch(self) -> Path:
        """Where the ranks put their shards, for the first to join."""
        return self.path.with_name(f".{self.path.name}.shards")


@dataclass
class Joined:
    """An array that is made of the elements of other sources, which may reach beyond its ends."""

    runs: Mapping[int, Source]  # by the index in this array of their first element
    dtype: str
    shape: tuple[int, ...]

    @property
    def is_on_a_device(self) -> bool:
        return any(getattr(run, "is_on_a_device", False) for run in self.runs.values())

    def copy_out(self, start: int, stop: int, buffer: Buffer, at: int) -> None:
        for element, run in self.runs.items():
            begin = element * dtypes.itemsize(self.dtype)
            first, last = max(start, begin), min(stop, begin + size_of(run))
            if first < last:
                run.copy_out(first - begin, last - begin, buffer, at + first - start)


def write_model_folder(export: Export, weights: Mapping[str, Source], budget: int) -> None:
    """`weights` are by their names without wrappers."""
    require_replaceable(export.path, export.origins)
    if not weights:
        raise CheckpointError("there are no weights to export")
    draft = Draft.begin(export.path)
    with draft.guarded():
        export.add_files(draft.folder)
        if export.adapter is None:
            shards = _lay_out_model(export, weights, draft.folder)
        else:
            shards = _lay_out_adapter(export.adapter, weights, draft.folder)
        for each in draft.folder.rglob("*"):
            disk.sync(each)
        written = write_shards(draft.folder, shards, budget)
        weights = {key: source for part in shards.values() for key, source in part.items()}
        layout = {
            "tree": {"dict": [[key, {"tensor": key}] for key in weights]},
            "export": sorted([*os.listdir(draft.folder), manifest.NAME]),
        }
        contents = Manifest(written.shards, whole_arrays(weights, written), layout=layout)
        disk.replace_file(draft.folder / manifest.NAME, contents.encode())
        disk.swap_in(draft.folder, draft.path)
    disk.remove_tree(draft.folder)


def _lay_out_model(export: Export, weights: Mapping[str, Source], folder: Path) -> _Shards:
    """Write the config and the index, and return the weights of each file."""
    config = _read_config(folder)
    # transformers 4 leaves this key out of the file where it is true by default.
    default = getattr(getattr(export.model, "config", None), "tie_word_embeddings", False)
    if config.get("tie_word_embeddings", default):
        weights = _without_tied_head(weights, config)
    weights = _as_stored(export.model, weights)
    sizes: Counter[str] = Counter()
    for source in weights.values():
        sizes[source.dtype] += size_of(source)
    # A loader that follows the base model's dtype would round the weights without a word.
    if main := next((name for name, _ in sizes.most_common() if name in FLOATS), None):
        config |= {key: main for key in ("dtype", "torch_dtype") if key in config} or {
            "dtype": main
        }
    _write_json(folder / "config.json", config)

    parts = list(split_into_shards(weights, export.shard_size))
    names = [f"model-{n:05d}-of-{len(parts):05d}.safetensors" for n in range(1, len(parts) + 1)]
    shards = dict(zip(names if len(parts) > 1 else ["model.safetensors"], parts, strict=True))
    if len(parts) > 1:
        index = {key: name for name, part in shards.items() for key in part}
        document = {"metadata": {"total_size": sizes.total()}, "weight_map": index}
        _write_json(folder / "model.safetensors.index.json", document)
    return shards


def _lay_out_adapter(adapter: Adapter, weights: Mapping[str, Source], folder: Path) -> _Shards:
    if missing := adapter.names.keys() - weights.keys():
        raise CheckpointError(f"the adapter's {min(missing)} is not among the weights")
    (folder / "config.json").unlink(missing_ok=True)  # or transformers looks for a whole model
    _write_json(folder / "adapter_config.json", adapter.config)
    return {"adapter_model.safetensors": {to: weights[name] for name, to in adapter.names.items()}}


def _without_tied_head(weights: Mapping[str, Source], config: dict[str, Any]) -> dict[str, Source]:
    """Leave out a tied head. Loaders tie it if the config says so, whatever the files hold."""
    head = next((key for key in weights if key.endswith(_HEADS)), None)
    if head is None:
        return dict(weights)
    rest = {key: source for key, source in weights.items() if key != head}
    with closing(Buffer(SEGMENT)) as first, closing(Buffer(SEGMENT)) as second:
        for source in (each for each in rest.values() if each.shape == weights[head].shape):
            pairs = zip(
                segment_sums(source, first), segment_sums(weights[head], second), strict=False
            )
            if all(one == other for one, other in pairs):
                return rest
    config["tie_word_embeddings"] = False
    return dict(weights)


def _as_stored(model: Any, weights: Mapping[str, Source]) -> Mapping[str, Source]:
    """Rename and split the weights as `save_pretrained` does."""
    from raykeep.util.weight_names import stored_pieces

    pieces = stored_pieces(model, {name: each.shape for name, each in weights.items()})
    if pieces is None:
        warnings.warn(
            "save_pretrained would transpose or join some of these weights. They are exported "
            "under the model's own names, which other loaders than transformers may refuse",
            stacklevel=2,
        )
        return weights
    # In the weights' own order, which transformers has sorted away.
    order = {name: n for n, name in enumerate(weights)}
    listed = sorted(pieces.items(), key=lambda item: (order[item[1].weight], item[1].start))
    return {
        name: Joined({-start: weights[weight]}, weights[weight].dtype, shape)
        for name, (weight, start, shape) in listed
    }


def _read_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (FileNotFoundError, ValueError, TypeError) as error:
        raise CheckpointError(f"the model's config.json cannot be read: {error}") from error


def _write_json(path: Path, document: object) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n")
