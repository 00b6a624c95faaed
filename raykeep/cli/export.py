"""Implements `raykeep export`, which writes a Hugging Face folder and unpickles nothing."""

import shutil
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from raykeep import disk
from raykeep.checkpoint.errors import CheckpointError, Damaged
from raykeep.checkpoint.exporting import export_stored, weights_in
from raykeep.checkpoint.manifest import read_manifest
from raykeep.checkpoint.model_folder import Export
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.staging import parse_budget, parse_size
from raykeep.cli import export_adapter
from raykeep.errors import RaykeepError
from raykeep.log import ignored
from raykeep.recipes.models.hub import download_description
from raykeep.store import snapshots
from raykeep.store.folder import RunFolder, RunInfo, file_name, publisher_of
from raykeep.store.mark import Mark, read_mark

# What describes a model and its tokenizer, as against its weights and its training.
_DESCRIPTION = [
    "config.json",
    "generation_config.json",
    "*token*.json",
    "*processor*.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "*.model",
    "*.tiktoken",
    "*.py",
]


def export(arguments: Namespace) -> None:
    budget = parse_budget(arguments.budget)
    shard_size = parse_size(arguments.shard_size, "the shard size")
    folder, out = RunFolder(disk.local_path(arguments.source)), disk.local_path(arguments.out)
    info, step = folder.read_info(), arguments.step
    scale = arguments.lora_alpha or export_adapter.alpha_of(info.config if info else {})
    if info is None:
        read_manifest(folder.path)  # so that a wrong path is not taken for a missing --base
        if step is not None:
            raise RaykeepError(f"--step is for a run folder, and {folder.path} is one checkpoint")
        choices = [(folder.path, f"the weights in {folder.path}")]
    else:
        # A recipe's checkpoint has the adapter by number, and its versions have it by name.
        choices = _weights_of_run(folder, arguments, published=bool(info.config.get("lora.rank")))
    if arguments.merge and scale is None:
        raise RaykeepError(f"--merge is for a LoRA run, which {folder.path} is not")
    base = _base(arguments.base, folder, info)
    add_files = partial(_copy_description, base)
    skeleton = _skeleton(base) if scale is None else None
    target = Export(out, add_files, arguments.dtype, budget, shard_size, skeleton)
    write: Callable[[Checkpoint, str | None, Export], None] = _write_model
    if scale is not None:
        name = arguments.base or (info and _model_of(info)) or base
        write = partial(export_adapter.write, base=str(name), alpha=scale, merge=arguments.merge)
    for path, what in choices:
        try:
            write(Checkpoint(path), arguments.key, target)
        except Damaged as error:
            if path == choices[-1][0]:
                raise
            print(f"Passed over {what}: {error}")
        else:
            print(f"Exported {what} to {out}")
            return


def _write_model(checkpoint: Checkpoint, key: str | None, target: Export) -> None:
    if any(".lora_A." in name for name in weights_in(checkpoint, key)):
        raise RaykeepError("those weights have a LoRA adapter; give its alpha, with --lora-alpha")
    export_stored(checkpoint, key, target)


def _weights_of_run(
    folder: RunFolder, arguments: Namespace, *, published: bool
) -> list[tuple[Path, str]]:
    """List the actor's checkpoints and versions up to the last finished step, newest first.

    For a snapshot there is one, as no other step's weights may stand in for it.
    """
    key, is_a_snapshot = arguments.key, arguments.step is not None
    mark = snapshots.find(folder, arguments.step) if is_a_snapshot else read_mark(folder)
    if mark is None:
        raise RaykeepError(f"{folder.path} has finished no step; name one of its checkpoints")
    actor = _actor(mark, arguments.actor)
    history, position = folder.actor(actor).history, mark.positions[actor]
    publishers = {file_name(actor), file_name(f"{actor}/0")}
    dated = {history.checkpoint(at): at for at in history.checkpoints() if at <= position}
    own = [folder.versions / name for name in mark.versions if publisher_of(name) in publishers]
    what = f"{actor} from the snapshot of step {mark.step}"
    if is_a_snapshot and not published:
        return [(history.checkpoint(position), what)]
    versions = {p: read_manifest(p).layout["position"] for p in own if _holds_weights(p, key)}
    dated = versions if published else dated | versions
    if published and not mark.step:
        raise RaykeepError("at step 0 the adapter changes nothing, so that is the base model")
    if is_a_snapshot:
        if not (current := [path for path in dated if _step(path, mark) == mark.step]):
            raise RaykeepError(f"{folder.path} holds no sound adapter of step {mark.step}")
        return [(max(current, key=dated.__getitem__), what)]
    if not dated:
        raise RaykeepError(f"{folder.path} holds no checkpoint of {actor}")
    # A version is later than the checkpoint that was taken just before its call.
    paths = sorted(dated, key=lambda path: (dated[path], path in own), reverse=True)
    steps = [mark.step if dated[path] == position else _step(path, mark) for path in paths]
    casts = {path: read_manifest(path).layout.get("dtype") for path in paths if path in own}
    notes = {path: f" (as it was published, in {cast})" for path, cast in casts.items() if cast}
    return [
        (path, f"{actor} as of step {step} of {mark.step} finished{notes.get(path, '')}")
        for path, step in zip(paths, steps, strict=True)
    ]


def _actor(mark: Mark, asked: str | None) -> str:
    actor = asked or (next(iter(mark.positions)) if len(mark.positions) == 1 else "policy")
    if actor not in mark.positions:
        raise RaykeepError(
            f"the run has no actor {actor!r}; --actor takes {', '.join(mark.positions)}"
        )
    return actor


def _holds_weights(path: Path, key: str | None) -> bool:
    try:
        return bool(weights_in(Checkpoint(path), key))
    except CheckpointError as error:
        ignored(error)
        return False


def _step(path: Path, mark: Mark) -> object:
    try:
        return min(read_manifest(path).layout["step"], mark.step)
    except Damaged as error:
        ignored(error)
        return "?"


def _model_of(info: RunInfo) -> object:
    return info.config.get("model") or info.config.get("actor_rollout_ref.model.path")


def _base(asked: str | None, folder: RunFolder, info: RunInfo | None) -> Path:
    """Find the folder that has the model's config and tokenizer."""
    beside = [path for path in (folder.model, folder.path) if (path / "config.json").is_file()]
    name = asked or (str(beside[0]) if beside else info and _model_of(info))
    if not isinstance(name, str):
        raise RaykeepError("name the model that has the config and the tokenizer, with --base")
    path = Path(name).expanduser()
    if not path.is_dir():
        path = download_description(name, f"--base {name}")
    if not (path / "config.json").is_file():
        raise RaykeepError(f"{name} has no config.json; name a model that has one, with --base")
    return path


def _skeleton(base: Path) -> Any:
    """Build the model without weights, for the names that its files give them."""
    if find_spec("transformers") is None:
        return None
    from raykeep.recipes.models.pretrained import Pretrained

    try:
        return Pretrained(str(base), base).skeleton()
    except RaykeepError as error:
        print(f"The weights keep their stored names: {error}", file=sys.stderr)
        return None


def _copy_description(base: Path, folder: Path) -> None:
    for path in {path for pattern in _DESCRIPTION for path in base.glob(pattern)}:
        shutil.copyfile(path, folder / path.name)
