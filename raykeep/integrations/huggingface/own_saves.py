"""Keeps a Trainer's own saves within the budget, and has each of them appear whole."""

import dataclasses
import os
import shutil
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import raykeep
from raykeep.integrations import patching
from raykeep.integrations.strategy_saves import without_zeros_copy
from raykeep.launch.training import warn

NEEDED = {
    "transformers:Trainer": "save_model _save _save_checkpoint _save_optimizer_and_scheduler "
    "_save_scaler _save_rng_state _get_output_dir",
    "transformers.trainer_callback": "ExportableState",
    "transformers:TrainerState": "save_to_json",
}
_STATE = "trainer_state.json"  # without which the Trainer refuses to resume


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
        with without_zeros_copy() if is_a_spectator else self._spilling(folder):
            result = original(self._redirected(output_dir), *args, **kwargs)
        if trainer.args.save_only_model:
            self._finish(folder)
        return result

    def _save(self, original: Any, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        if not self._trainer.args.should_save:
            return original(output_dir, *args, **kwargs)
        with self._drafting(self._or_the_default(output_dir)) as draft:
            return original(str(draft), *args, **kwargs)

    def _save_optimizer(self, original: Any, output_dir: str) -> Any:
        """DeepSpeed's checkpoints and FSDP's sharded ones gather nothing."""
        trainer = self._trainer
        is_sharded = trainer.is_deepspeed_enabled or (
            trainer.is_fsdp_enabled
            and "FULL" not in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
        )
        with nullcontext() if is_sharded else self._spilling(output_dir):
            return original(self._redirected(output_dir))

    def _save_scaler(self, original: Any, output_dir: str) -> Any:
        return original(self._redirected(output_dir))

    def _save_rng_state(self, original: Any, output_dir: str) -> None:
        original(self._redirected(output_dir))
        self._finish(output_dir)

    def save_checkpoint(
        self, original: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Have the ranks write to a hidden folder, which a search for the last checkpoint skips.

        It gets its name after the last of their parts, since the Trainer goes on to upload it and
        to delete the older ones.
        """
        trainer = self._trainer
        folder = Path(trainer._get_output_dir(trial), f"checkpoint-{trainer.state.global_step}")
        self._remove_drafts(folder.parent)
        trainer.accelerator.wait_for_everyone()
        with ExitStack() as stack:
            self._unfinished = folder
            stack.callback(setattr, self, "_unfinished", None)
            at_once = partial(_write_at_once, trainer.args.process_index)
            stack.enter_context(patching.wrap(trainer.state, "save_to_json", at_once))
            return original(trainer, model, trial, *args, **kwargs)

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
                self._move(draft, folder)
        trainer.accelerator.wait_for_everyone()

    def _write_state(self, draft: Path) -> None:
        """Write the state ahead of the Trainer, so that the checkpoint never lacks it."""
        trainer = self._trainer
        kind = patching.find("transformers.trainer_callback:ExportableState")
        callbacks = *trainer.callback_handler.callbacks, trainer.control
        stateful = [each for each in callbacks if isinstance(each, kind)]
        draft.mkdir(parents=True, exist_ok=True)
        dataclasses.replace(trainer.state, stateful_callbacks=stateful).save_to_json(draft / _STATE)

    def _move(self, draft: Path, folder: Path) -> None:
        """Where it replaces a checkpoint of the same step, the state goes first and comes last."""
        last = [_STATE] if folder.exists() and (draft / _STATE).exists() else []
        with self._drafting(folder) as whole:
            for name in set(os.listdir(draft)) - set(last):
                shutil.move(draft / name, whole / name)
            for name in last:
                (folder / name).unlink(missing_ok=True)
        for name in last:
            shutil.move(draft / name, folder / name)
        draft.rmdir()

    def _remove_drafts(self, run_folder: Path) -> None:
        """Remove what killed saves have left."""
        if self._trainer.is_local_process_zero():
            for each in run_folder.glob(".*checkpoint-*.raykeep-draft*"):
                shutil.rmtree(each, ignore_errors=True)

    def _or_the_default(self, output_dir: str | None) -> str:
        return self._trainer.args.output_dir if output_dir is None else output_dir

    def _redirected(self, output_dir: str | None) -> str | None:
        if output_dir is None or Path(output_dir) != self._unfinished:
            return output_dir
        return str(_draft_of(Path(output_dir)))

    def _spilling(self, folder: str) -> AbstractContextManager[None]:
        return raykeep.checkpoint.spilling(folder, self.budget, warn=warn)

    def _drafting(self, folder: str | Path) -> AbstractContextManager[Path]:
        return raykeep.checkpoint.drafting(folder, writer=self._trainer.args.process_index)


@cache
def _stage_checkpoints() -> None:
    """Patch the class, since a subclass with a way of its own may expect the folder at once."""

    def save(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if staged := getattr(trainer._save, "staged", None):
            return staged.save_checkpoint(original, *args, **kwargs)
        return original(trainer, *args, **kwargs)

    patching.wrap(patching.find("transformers:Trainer"), "_save_checkpoint", save)


def _draft_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.raykeep-draft")


def _write_at_once(writer: int, original: Any, json_path: str) -> None:
    """The Trainer writes its state over the one that is there, which a kill would cut short."""
    path = Path(json_path)
    with raykeep.checkpoint.drafting(path.parent, writer=writer) as draft:
        original(str(draft / path.name))
