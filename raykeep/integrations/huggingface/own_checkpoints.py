"""Follows a Trainer at the level Checkpoints, where a restart goes on from its own last save."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raykeep.integrations.huggingface import support
from raykeep.integrations.huggingface.callback import Callback
from raykeep.launch.checkpointed import Checkpointed
from raykeep.launch.stepped import Stepped


def follow(
    run: Stepped, trainer: Any, reasons: Sequence[str], first: int, *, saves: bool = False
) -> None:
    """With `saves`, the Trainer saves after its next step, so that the earlier ones are safe."""
    trainer.add_callback(_Follower(run, trainer, run.with_checkpoints(reasons, first), saves))


def to_go_on_from(recorded: str, since: float, given: Any) -> Any:
    """Return the latest whole one of those that this run has written, or else that is given.

    The Trainer may have written another and removed the recorded one just before a death.
    """
    beside = Path(recorded).parent.glob("checkpoint-*/trainer_state.json")
    later = [str(each.parent) for each in beside if each.stat().st_mtime > since]
    return max([recorded, *later, given], key=support.step_of)


class _Follower(Callback):
    def __init__(
        self, run: Stepped, trainer: Any, progress: Checkpointed | None, saves: bool
    ) -> None:
        self._run, self._trainer, self._progress = run, trainer, progress
        self._saves, self._is_stopping = saves, False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._progress is not None:
            self._progress.note_steps(state.global_step, state.max_steps)
        self._is_stopping = self._run.is_stopping() and not control.should_training_stop
        control.should_save |= self._is_stopping or self._saves
        self._saves = False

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
