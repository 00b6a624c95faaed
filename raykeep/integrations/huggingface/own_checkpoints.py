"""Follows a Trainer at the level Checkpoints, where a restart goes on from its own last save."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from raykeep.launch.stepped import Stepped


def follow(run: Stepped, trainer: Any, reasons: Sequence[str], first: int) -> None:
    trainer.add_callback(_Follower(run, trainer, reasons, first))


class _Follower(TrainerCallback):
    def __init__(self, run: Stepped, trainer: Any, reasons: Sequence[str], first: int) -> None:
        self._run, self._trainer, self._is_stopping = run, trainer, False
        self._progress = run.with_checkpoints(reasons, first)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._progress is not None:
            self._progress.note_steps(state.global_step, state.max_steps)
        self._is_stopping = self._run.is_stopping() and not control.should_training_stop
        control.should_save |= self._is_stopping

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """A checkpoint of the weights alone would have a restart go on with a new optimizer."""
        self._run.gather(None)  # so that every rank has written its part
        if self._progress is not None and not args.save_only_model:
            path = Path(args.output_dir, f"checkpoint-{state.global_step}").absolute()
            self._progress.on_saved(path, state.global_step)
        if self._is_stopping:
            self._run.stop()

    def on_train_end(self, *args: Any, **_: Any) -> None:
        handler = self._trainer.callback_handler  # which is going through the old list
        handler.callbacks = [each for each in handler.callbacks if each is not self]
