"""Runs a verl job at the level Checkpoints: it goes on from verl's own, and saves one at a stop.

verl saves only at one point of a step, where its rollout engine leaves room on the GPU. So a save
is asked for by setting `trainer.save_freq` to 1 for that step. A checkpoint counts once verl has
named it in its tracker file, which it does last. Nothing here needs a name of verl's to exist.
"""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

from raykeep import RaykeepError
from raykeep.integrations.verl import sizes
from raykeep.integrations.verl.checkpoints import TRACKER, Checkpoints
from raykeep.launch.checkpointed import SAVE, STEP, VALIDATION, Checkpointed
from raykeep.util.log import ignoring

_TIMES_A_SAVE = 20  # between the saves of a job with no `save_freq`, which so cost it 5%


class _Finished(Exception):
    """The checkpoint is of the last step, after which verl's legacy trainer would do another."""


def go_on_from_the_last(run: Checkpointed, config: Any) -> None:
    """Have verl load the last checkpoint that this job has finished, if there is one.

    The job's own `resume_mode` says where it begins, and would throw its progress away.
    """
    _look_for_a_new_one(run)
    if (path := run.checkpoint) is None:
        return
    if not path.is_dir():
        raise RaykeepError(
            f"this job's last checkpoint, {path}, is gone; put it back, or give --dir a new folder"
        )
    config.trainer.resume_mode, config.trainer.resume_from_path = "resume_path", str(path)


def _written_at(folder: Path) -> int | None:
    with ignoring(OSError):
        return (folder / TRACKER).stat().st_mtime_ns
    return None


def _own_folder(run: Checkpointed) -> str:
    """Name the folder, below verl's, for the saves that the job has not asked for."""
    return f"raykeep-{run.id[:8]}"


def _look_for_a_new_one(run: Checkpointed) -> None:
    if "folder" not in run.notes:
        return
    folder, before = Path(run.notes["folder"]), run.checkpoint
    if (written := _written_at(folder)) in (None, run.notes["seen"]):
        return
    with ignoring(OSError, ValueError):  # a death has left the file empty
        path = folder / f"global_step_{(step := int((folder / TRACKER).read_text()))}"
        if Checkpoints(folder, run.id).is_ours(path) or not run.notes["are_marked"]:
            run.on_saved(path, step)
        run.note(seen=written)
    if before is not None and before != run.checkpoint and before.parent.name == _own_folder(run):
        shutil.rmtree(before, ignore_errors=True)  # one that nobody asked for is enough


@contextmanager
def following(run: Checkpointed, cls: Any, config: Any) -> Iterator[None]:
    """Surround the training of a trainer of that class, or with None of one in another process."""
    go_on_from_the_last(run, config)
    steps = _Steps(run, config.trainer, marks_saves=hasattr(cls, "_save_checkpoint"))
    sizes.require_loadable(config.trainer)
    with ExitStack() as stack:
        stack.enter_context(run.running(steps.first, steps.ask_for_a_save if cls else None))
        if cls is not None:
            counter = property(steps.count_of, steps.set_count)
            stack.enter_context(patch.object(cls, "global_steps", counter, create=True))
            for name, wrapper in (("_save_checkpoint", steps.save), ("_validate", steps.validate)):
                if hasattr(cls, name):
                    stack.enter_context(
                        patch.object(cls, name, _around(getattr(cls, name), wrapper))
                    )
        with ignoring(_Finished):
            yield
        _look_for_a_new_one(run)


def _around(method: Callable[..., Any], wrapper: Callable[[Any], Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with wrapper(trainer):
            return method(trainer, *args, **kwargs)

    return call


class _Steps:
    """Follows the trainer's `global_steps`, which every one of verl's loops raises at a step."""

    def __init__(self, run: Checkpointed, settings: Any, *, marks_saves: bool) -> None:
        self._run = run
        self._settings = settings
        self._save_freq = settings.save_freq
        self._has_begun = False
        self._saved_at = time.monotonic()
        folder, mode = Path(settings.default_local_dir).absolute(), settings.resume_mode
        self.first = Checkpoints(folder, run.id).step_to_begin_after(
            mode, settings.resume_from_path
        )
        if mode == "auto":  # before its folder may change
            settings.resume_mode = "resume_path" if self.first else "disable"
            settings.resume_from_path = str(folder / f"global_step_{self.first}")
        if self._save_freq <= 0:  # the next job with that folder must not resume from such saves
            folder /= _own_folder(run)
            settings.default_local_dir = str(folder)
        self._checkpoints = Checkpoints(folder, run.id)
        # Where its saves cannot be marked, one that a death has cut short looks like another's.
        is_known = not marks_saves and run.notes.get("folder") == str(folder)
        if not settings.get("val_only") and not is_known:
            self._checkpoints.make_way_after(self.first)
        run.note(folder=str(folder), seen=_written_at(folder), are_marked=marks_saves)

    def ask_for_a_save(self) -> None:
        self._settings.save_freq = 1

    def count_of(self, trainer: Any) -> Any:
        try:
            return vars(trainer)["global_steps"]
        except KeyError as error:
            raise AttributeError("global_steps") from error

    def set_count(self, trainer: Any, step: int) -> None:
        vars(trainer)["global_steps"] = step
        if step <= self.first:  # it is loading
            return
        run, total = self._run, getattr(trainer, "total_training_steps", None)
        is_over = total is not None and step > total
        self._settings = trainer.config.trainer
        self._settings.save_freq = self._save_freq
        if is_over or run.is_stopping:
            _await_an_asynchronous_save(trainer)
        _look_for_a_new_one(run)
        run.on_step(step - 1, total)
        if is_over and not self._has_begun:
            raise _Finished
        self._has_begun = True
        if run.is_stopping or step == total or (self._save_freq <= 0 and self._is_a_save_due()):
            self.ask_for_a_save()

    def _is_a_save_due(self) -> bool:
        """The first is made at once, which shows what one costs."""
        if self._run.checkpoint is None:
            return True
        seconds = self._run.longest(SAVE) or self._run.longest(STEP) or 0.0
        return time.monotonic() - self._saved_at >= _TIMES_A_SAVE * seconds

    @contextmanager
    def save(self, trainer: Any) -> Iterator[None]:
        self._run.require_no_death()
        with self._run.doing(SAVE):
            self._checkpoints.before_saving(trainer.global_steps)
            yield
            self._saved_at = time.monotonic()
            _look_for_a_new_one(self._run)

    def validate(self, trainer: Any) -> Any:
        return self._run.doing(VALIDATION)


def _await_an_asynchronous_save(trainer: Any) -> None:
    ranks = getattr(trainer, "actor_rollout_wg", None)
    if finalize := getattr(ranks, "async_calls_finalize_fn_exec", None):
        finalize(blocking=True)
