"""Implements `raykeep export`, which writes a Hugging Face folder and unpickles nothing."""

from argparse import Namespace
from dataclasses import replace
from functools import partial

from raykeep.checkpoint.errors import Damaged
from raykeep.checkpoint.exporting import export_stored
from raykeep.checkpoint.model_folder import Export, exported_dtype
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.replacing import require_replaceable
from raykeep.checkpoint.staging import parse_budget, parse_size
from raykeep.checkpoint.stored_models import StoredModel, model_in
from raykeep.cli import export_adapter, export_base
from raykeep.cli.export_steps import Step, actor_in
from raykeep.errors import RaykeepError
from raykeep.history.request import read_request
from raykeep.store import snapshots
from raykeep.store.folder import RunFolder, RunInfo
from raykeep.store.lineage import RECOVERY
from raykeep.store.mark import read_mark
from raykeep.store.status import require_actors
from raykeep.util import disk

_TRIES = 5  # as a live run deletes a step's weights once it has later ones


class _NotStored(RaykeepError):
    pass


def export(arguments: Namespace) -> None:
    exported_dtype("float32", arguments.dtype)
    folder, out = RunFolder(disk.local_path(arguments.source)), disk.local_path(arguments.out)
    instead = "Use the model that the trainer has saved, or one of its own checkpoints"
    require_actors(folder, "export", instead)
    if (info := folder.read_info()) is None:
        checkpoint = Checkpoint(folder.path)
        if arguments.step is not None:
            raise RaykeepError(f"--step is for a run folder, and {folder.path} is one checkpoint")
        _base_name(folder, None, arguments.base)
        _write(model_in(checkpoint, arguments.key), folder, None, arguments)
        what = f"the weights in {folder.path}"
    elif arguments.step is not None:
        mark = snapshots.find(folder, arguments.step)
        step = Step(folder, info, mark, actor_in(mark, arguments.actor))
        _write_step(step, arguments)
        what = f"{step.actor} from the snapshot of step {mark.step}"
    else:
        step = _write_last_step(folder, info, arguments)
        what = f"{step.actor} as of step {step.mark.step} of {step.mark.step} finished"
    print(f"Exported {what} to {out}")


def _write_last_step(
    folder: RunFolder, info: RunInfo, arguments: Namespace, tries: int = _TRIES
) -> Step:
    if (mark := read_mark(folder)) is None or not mark.step:
        raise RaykeepError(f"{folder.path} has finished no step, so it has no trained weights")
    if (rollback := read_request(folder)) and rollback.by != RECOVERY:
        raise RaykeepError(f"the run is being {rollback.describe()}; give --step {rollback.step}")
    if mark.health.trouble and mark.health.kind == "weights":
        listed = ", ".join(map(snapshots.describe, snapshots.listing(folder, mark)))
        raise RaykeepError(f"the run has diverged: {mark.health.trouble}; --step takes {listed}")
    step = Step(folder, info, mark, actor_in(mark, arguments.actor))
    try:
        _write_step(step, arguments)
    except _NotStored as error:
        if tries > 1 and read_mark(folder) != mark:
            return _write_last_step(folder, info, arguments, tries - 1)
        raise RaykeepError(f"{error}; {step.other_ways()}") from error
    return step


def _write_step(step: Step, arguments: Namespace) -> None:
    problem = "they were not saved, and an export replays no journal"
    for path in step.copies(arguments.key, arguments.dtype):
        try:
            _write(step.open(path, arguments.key), step.folder, step.info, arguments)
        except Damaged as error:
            problem = str(error)
        else:
            return
    raise _NotStored(f"cannot export {step.actor}'s weights of step {step.mark.step}: {problem}")


def _base_name(folder: RunFolder, info: RunInfo | None, asked: str | None) -> str:
    beside = [str(path) for path in (folder.model, folder.path) if (path / "config.json").is_file()]
    if not (names := [asked] if asked else beside + (info.base_models() if info else [])):
        raise RaykeepError("name the model that has the config and the tokenizer, with --base")
    return names[0]


def _write(
    model: StoredModel, folder: RunFolder, info: RunInfo | None, arguments: Namespace
) -> None:
    budget, size = (
        parse_budget(arguments.budget),
        parse_size(arguments.shard_size, "the shard size"),
    )
    alpha = export_adapter.alpha_of(info.config if info else {})
    adapter = export_adapter.adapter_in(model, arguments.lora_alpha, alpha)
    if arguments.merge and adapter is None:
        raise RaykeepError(f"--merge is for a LoRA run, which {folder.path} is not")
    started_from = info.base_models() if info else []
    out = disk.local_path(arguments.out).resolve()
    origins = [arguments.base, *started_from, model.note.origin, model.checkpoint.folder]
    require_replaceable(out, origins)
    base = export_base.find(_base_name(folder, info, arguments.base))
    add_files = partial(
        export_base.copy_description, base, None if arguments.base else model.note.config
    )
    shapes = {name: each.shape for name, each in model.weights.items()}
    skeleton = export_base.skeleton(base, None if adapter else shapes)
    target = Export(out, add_files, arguments.dtype, budget, size, skeleton, origins)
    if adapter is None:
        export_base.require_fit(base, skeleton, shapes)
        export_stored(model, target)
        return
    # Never the run's own `model/`, into which an adapter may have been merged already.
    name = arguments.base or next(iter(started_from), None) or model.note.origin
    if not name:
        raise RaykeepError("name the model that the adapter was trained on, with --base")
    adapter = replace(adapter, config=adapter.config | {"base_model_name_or_path": name})
    if arguments.merge:
        export_adapter.merge(model, replace(target, adapter=adapter), name)
    else:
        export_stored(model, replace(target, adapter=adapter))
