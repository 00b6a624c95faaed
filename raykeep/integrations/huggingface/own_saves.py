"""Keeps a Trainer's own saves within the budget, and has each of them appear whole."""

import dataclasses
import os
import re
import shutil
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import raykeep
from raykeep.integrations import patching
from raykeep.integrations.strategy_saves import spilling, warn_once, without_zeros_copy
from raykeep.launch.training import warn

NEEDED = {
    "transformers:Trainer": "save_model _save _save_checkpoint _save_optimizer_and_scheduler "
    "_save_scaler _save_rng_state _get_output_dir",
    "accelerate.utils": "gather_object",
    "transformers.trainer_callback": "ExportableState",
    "transformers:TrainerState": "save_to_json",
}
_STATE = "trainer_state.json"  # without which the Trainer refuses to resume
_DRAFT = re.compile(r"_+checkpoint-\d+(\.raykeep-draft(-\d+)?)+")
# Only these packages' code is given a draft. Other code may rely on the folder's name.
_KNOWN = "transformers", "trl", "swift", "raykeep"
_OF_THE_MODEL = "_save", "_save_model"  # the second is ms-swift's
_OF_THE_REST = "save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state"


def stage_saves(trainer: Any, budget: int | str = "64MiB") -> None:
    """Stage this trainer's `save_model` and checkpoints from now on. Every rank calls it."""
    if staged := getattr(trainer._save, "staged", None):
        staged.budget = budget
    elif reason := _why_not(trainer):
        if trainer.args.process_index == 0:
            warn(f"the Trainer's own saves may gather the model in memory, since {reason}")
    else:
        _Saves(trainer, budget).attach()


def _why_not(trainer: Any) -> str | None:
    if gone := patching.missing(NEEDED):
        return f"this release of transformers lacks {', '.join(gone)}"
    if getattr(trainer.args, "use_flash_ckpt", False):
        return "use_flash_ckpt hands them to another process"
    return None


class _Saves:
    """The Trainer's own code makes each save. This changes where it gathers and where it writes."""

    def __init__(self, trainer: Any, budget: int | str) -> None:
        self._trainer, self.budget = trainer, budget
        self._unfinished: Path | None = None  # the checkpoint that the ranks are writing
        self._put_off: list[Path] = []  # files to move to the save's folder once it is whole

    def attach(self) -> None:
        trainer = self._trainer
        patching.wrap(trainer, "save_model", self._save_model)
        patching.wrap(trainer, "_save", self._save)
        patching.wrap(trainer, "_save_optimizer_and_scheduler", self._save_optimizer)
        patching.wrap(trainer, "_save_scaler", self._save_scaler)
        patching.wrap(trainer, "_save_rng_state", self._save_rng_state)
        trainer._save.staged = self
        _stage_checkpoints()
        self._remove_drafts(Path(trainer.args.output_dir))

    def _save_model(
        self, original: Any, output_dir: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        trainer, folder = self._trainer, self._or_the_default(output_dir)
        is_a_spectator = trainer.is_deepspeed_enabled and not trainer.args.should_save
        with without_zeros_copy() if is_a_spectator else spilling(folder, self.budget):
            result = original(self._redirected(output_dir), *args, **kwargs)
        if trainer.args.save_only_model:
            self._finish(folder)
        return result

    def _save(self, original: Any, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        if not (self._trainer.args.should_save and self._has_only_known(*_OF_THE_MODEL)):
            return original(output_dir, *args, **kwargs)
        folder, self._put_off = self._or_the_default(output_dir), []
        with (
            _drafting(folder, self._trainer.args.process_index) as draft,
            patching.wrap(shutil, "move", partial(self._move_later, draft)),
        ):
            result = original(str(draft), *args, **kwargs)
        if self._unfinished is None:
            self._move_what_was_put_off(Path(folder))
        return result

    def _move_later(
        self, draft: Path, move: Any, src: Any, dst: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """ms-swift moves its predictions into a save, and a draft may yet be deleted."""
        if (Path(src).parent, Path(dst)) != (draft.parent, draft / Path(src).name):
            return move(src, dst, *args, **kwargs)
        self._put_off.append(Path(src))
        return dst

    def _move_what_was_put_off(self, folder: Path) -> None:
        while self._put_off:
            shutil.move(file := self._put_off.pop(), folder / file.name)

    def _has_only_known(self, *methods: str) -> bool:
        """Say whether every override of these methods is a known package's."""
        spaces = map(vars, (self._trainer, *type(self._trainer).__mro__))
        return all(_is_known(each[name]) for each in spaces for name in methods if name in each)

    def _save_optimizer(self, original: Any, output_dir: str) -> Any:
        """DeepSpeed's checkpoints and FSDP's sharded ones gather nothing."""
        trainer = self._trainer
        is_sharded = trainer.is_deepspeed_enabled or (
            trainer.is_fsdp_enabled
            and "FULL" not in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
        )
        with nullcontext() if is_sharded else spilling(output_dir, self.budget):
            return original(self._redirected(output_dir))

    def _save_scaler(self, original: Any, output_dir: str) -> Any:
        return original(self._redirected(output_dir))

    def _save_rng_state(self, original: Any, output_dir: str) -> None:
        original(self._redirected(output_dir))
        self._finish(output_dir)

    def save_checkpoint(
        self, original: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Have the ranks write to a draft, which a search for the last checkpoint skips.

        It gets its name after the last of their parts, since the Trainer goes on to upload it and
        to delete the older ones.
        """
        trainer = self._trainer
        folder = Path(trainer._get_output_dir(trial), f"checkpoint-{trainer.state.global_step}")
        self._remove_drafts(folder.parent)
        trainer.accelerator.wait_for_everyone()
        votes = patching.find("accelerate.utils:gather_object")([self._can_draft(original, folder)])
        with ExitStack() as stack:
            self._unfinished = folder if all(votes) else None
            stack.callback(setattr, self, "_unfinished", None)
            at_once = partial(_write_at_once, trainer.args.process_index)
            stack.enter_context(patching.wrap(trainer.state, "save_to_json", at_once))
            result = original(trainer, model, trial, *args, **kwargs)
            self._finish(folder)
        return result

    def _can_draft(self, original: Any, folder: Path) -> bool:
        trainer = self._trainer
        engine = getattr(trainer.model_wrapped, "checkpoint_engine", None)
        if getattr(engine, "is_decoupled", bool)():  # DeepSpeed then writes on into the next step
            return False
        if not (_is_known(original) and self._has_only_known(*_OF_THE_MODEL, *_OF_THE_REST)):
            return False
        if folder.is_symlink():  # which may lead to another disk
            return False
        if trainer.args.process_index:
            return True
        draft = _draft_of(folder)
        with _drafting(draft, 0) as trial:  # which is the folder itself where nothing can move
            can_move = trial != draft.resolve()
        shutil.rmtree(draft, ignore_errors=True)
        return can_move

    def _finish(self, output_dir: str | Path) -> None:
        """Give the checkpoint its name, if `output_dir` is the one that is being written."""
        if (folder := Path(output_dir)) != self._unfinished:
            return
        trainer, draft, self._unfinished = self._trainer, _draft_of(folder), None
        if getattr(trainer.state, "best_global_step", None) == trainer.state.global_step:
            trainer.state.best_model_checkpoint = os.fspath(output_dir)  # it has looked too early
        if trainer.args.process_index == 0:
            self._write_state(draft)
        # A node that does not share the first one's folder then still has a draft of its own.
        for has_the_turn in (trainer.args.process_index == 0, trainer.is_local_process_zero()):
            trainer.accelerator.wait_for_everyone()
            if has_the_turn and folder.parent.is_dir() and draft.name in os.listdir(folder.parent):
                if trainer.args.should_save and trainer.args.process_index:
                    self._write_state(draft)
                raykeep.checkpoint.move_in(draft, folder, warn=warn)
        trainer.accelerator.wait_for_everyone()
        self._move_what_was_put_off(folder)

    def _write_state(self, draft: Path) -> None:
        """Write the state ahead of the Trainer, so that the checkpoint never lacks it."""
        trainer = self._trainer
        kind = patching.find("transformers.trainer_callback:ExportableState")
        callbacks = *trainer.callback_handler.callbacks, trainer.control
        stateful = [each for each in callbacks if isinstance(each, kind)]
        draft.mkdir(parents=True, exist_ok=True)
        dataclasses.replace(trainer.state, stateful_callbacks=stateful).save_to_json(draft / _STATE)

    def _remove_drafts(self, run_folder: Path) -> None:
        """Remove what killed saves have left."""
        if self._trainer.is_local_process_zero():
            for each in run_folder.glob("_*"):
                if _DRAFT.fullmatch(each.name):
                    shutil.rmtree(each, ignore_errors=True)

    def _or_the_default(self, output_dir: str | None) -> str:
        return self._trainer.args.output_dir if output_dir is None else output_dir

    def _redirected(self, output_dir: str | None) -> str | None:
        if output_dir is None or Path(output_dir) != self._unfinished:
            return output_dir
        return str(_draft_of(Path(output_dir)))


@cache
def _stage_checkpoints() -> None:
    """Patch the class, since a subclass with a way of its own may expect the folder at once."""

    def save(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if staged := getattr(trainer._save, "staged", None):
            return staged.save_checkpoint(original, *args, **kwargs)
        return original(trainer, *args, **kwargs)

    patching.wrap(patching.find("transformers:Trainer"), "_save_checkpoint", save)


def _is_known(function: Any) -> bool:
    """Go by where the code is, since `functools.wraps` gives a wrapper the module of another."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    inner = getattr(function, "__wrapped__", None)
    return package in _KNOWN and (inner is None or _is_known(inner))


def _drafting(folder: str | Path, writer: int) -> AbstractContextManager[Path]:
    return raykeep.checkpoint.drafting(folder, writer=writer, warn=warn_once)


def _draft_of(folder: Path) -> Path:
    """The Trainer's uploads to the Hub skip the names that begin with `_`."""
    return folder.with_name(f"_{folder.name}.raykeep-draft")


def _write_at_once(writer: int, original: Any, json_path: str) -> None:
    """The Trainer writes its state over the one that is there, which a kill would cut short."""
    path = Path(json_path)
    with _drafting(path.parent, writer) as draft:
        original(str(draft / path.name))
