"""Makes each of verl's `global_steps` one step of the run.

A step is finished when the trainer has raised its count and asks for more: the legacy one for a
batch, V1 in `on_step_begin` or `step`. The hooks lie on the trainer itself or on its own class, so
they come before whatever a project's subclass overrides.
"""

import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial, wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

import raykeep
from raykeep.integrations.verl import tracking, trainer_state
from raykeep.integrations.verl.batches import Batches
from raykeep.integrations.verl.checkpoints import Checkpoints
from raykeep.integrations.verl.prompts import WaitingPrompts
from raykeep.integrations.verl.rows import Rows
from raykeep.util.log import ignoring


class Finished(Exception):
    """verl's loop would go past the last step, as when a finished run is started again."""


class Loop:
    """verl counts from 1: while its `global_steps` is N, the run has finished N - 1 steps."""

    _trainer: Any
    _is_v1: bool
    _last: int  # verl's number of the run's last step
    _batches: Batches
    _state: trainer_state.TrainerState

    def __init__(self, run: raykeep.Run, settings: Any) -> None:
        """`settings` is the `trainer` section of verl's config."""
        self._run, self._settings, self._rows = run, settings, Rows(run)
        run_id = json.loads((run.path / "run.json").read_bytes())["id"]
        self._checkpoints = Checkpoints(Path(settings.default_local_dir), run_id)
        # verl's count at the run's start, and how far an earlier release's count is behind verl's.
        self._first, self._before = self._rows.beginning()
        self._steps: Iterator[int] | None = None
        self._current: int | None = None  # verl's number of the step that is under way
        self._taken = 0  # batches, before that step
        self._prompts: WaitingPrompts | None = None
        self._until_a_request = ExitStack()

    @property
    def _finished(self) -> int:
        return self._before + self._run.step

    def make_way_for_verls_saves(self) -> None:
        settings, step = self._settings, self._finished
        if not step:
            step = self._checkpoints.step_to_begin_after(
                settings.resume_mode, settings.resume_from_path
            )
        self._make_way_after(step, settings.total_training_steps or math.inf)

    def take_over(self, trainer_class: Any, *, is_v1: bool) -> None:
        """Call it with the class of the job's trainer, before that is initialised."""
        from verl.utils.tracking import Tracking

        tracking.continue_in(self._run.path)
        bases = (each for each in trainer_class.__mro__ if each.__module__.startswith("verl."))
        *_, verls = (each for each in bases if "_load_checkpoint" in vars(each))
        self._is_v1 = is_v1
        _wrap(trainer_class, __init__=self._init, fit=self._fit)
        _wrap(verls, _load_checkpoint=self._load_unless_resumed)
        _wrap(Tracking, log=self._log_here_too)

    def finish(self) -> bool:
        """Say whether the run has trained, once `fit` has returned."""
        return self._steps is not None and self._finished > self._first

    def _init(self, trainer: Any, init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        _hook(trainer, _load_checkpoint=self._load, _save_checkpoint=self._save)
        if self._is_v1:
            _hook(trainer, on_init_end=self._end_init)
        init(*args, **kwargs)

    def _make_way_after(self, step: int, last: float) -> None:
        if self._settings.save_freq > 0 and step < last and not self._settings.get("val_only"):
            self._checkpoints.make_way_after(step)

    def _save(self, trainer: Any, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._checkpoints.before_saving(trainer.global_steps)
        return save(*args, **kwargs)

    def _load(self, trainer: Any, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """On a resume, a subclass's own part runs as in the first launch, and verl's not at all."""
        with ExitStack() as stack:
            if self._run.step and not self._first:
                stack.enter_context(_set(trainer.config.trainer, resume_mode="disable"))
            loaded = load(*args, **kwargs)
        if not self._is_v1:
            self._begin(trainer)
        return loaded

    def _load_unless_resumed(self, trainer: Any, load: Callable[[], Any]) -> None:
        if self._run.step:
            trainer.global_steps = self._first
        else:
            load()

    def _end_init(self, trainer: Any, on_init_end: Callable[[], None]) -> None:
        """V1's setup may create more actors after it has loaded its checkpoint."""
        prompts = self._prompts = WaitingPrompts(trainer)
        _hook(trainer, on_step_begin=self._request_and, step=self._request_and)
        _hook(
            trainer,
            _submit_batch_to_rollout=prompts.submit,
            _reissue_inflight_prompts=prompts.reissue,
        )
        self._begin(trainer)
        on_init_end()

    def _begin(self, trainer: Any) -> None:
        """Begin the run's loop, which on a resume restores the actors."""
        run, settings, self._trainer = self._run, trainer.config.trainer, trainer
        if not run.step:
            self._first = trainer.global_steps
            self._before = self._first if (run.path / "mark").exists() else 0
        per_epoch = trainer.steps_per_epoch if self._is_v1 else len(trainer.train_dataloader)
        last = min(trainer.total_training_steps, per_epoch * settings.total_epochs)
        trainer_state.watch(run, trainer)
        on_request = (lambda: True) if self._is_v1 else self._request
        batches = trainer.train_dataloader = Batches(trainer.train_dataloader, on_request)
        self._batches = batches
        self._state = trainer_state.TrainerState(trainer, batches, self._prompts, self._before)
        run.keep("verl", trainer_state.Kept(self._state))
        first, total = self._first - self._before, max(last - self._before, 0)
        self._steps = run.steps(total, first=first, progress=False, skip=self._skip)
        self._state.restore(self._first, self._finished)
        self._last, trainer.global_steps = last, self._finished
        self._make_way_after(self._finished, last)  # the resume may have gone further back
        if self._finished > self._first and not settings.get("val_only"):
            settings.val_before_train = False
            if not self._is_v1:
                self._begin_fit_as_at_first()

    def _begin_fit_as_at_first(self) -> None:
        """Show `fit` the first launch's count until it asks for a batch: see `Batches`."""
        manager, finished = self._trainer.checkpoint_manager, self._finished
        push = manager.update_weights
        pushing = patch.object(manager, "update_weights", lambda *_, **__: push(finished))
        self._until_a_request.enter_context(pushing)
        self._until_a_request.callback(_move_bars, self._trainer, self._first, finished)
        self._trainer.global_steps = self._first

    def _fit(self, trainer: Any, fit: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with ignoring(Finished):
            result = fit(*args, **kwargs)
            self._end(trainer)
            return result
        return None

    def _end(self, trainer: Any) -> None:
        """Finish the step in which `fit` has returned, unless its data ran out first."""
        if self._current is None:
            return
        if trainer.global_steps > self._current or not self._batches.has_run_out:
            with ignoring(Finished):
                self._next_step(has_returned=True)
        if self._current is not None:
            self._current = None
            self._run.end_here()
            self._rows.end()

    def _request_and(self, trainer: Any, method: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        self._request()
        return method(*args, **kw)

    def _request(self) -> bool:
        """Begin a step if the trainer has raised its count. Say whether one is under way."""
        count = self._trainer.global_steps
        if self._current is None:
            if count == self._first:  # a look at the data, before the loop
                return False
            self._until_a_request.close()
            self._begin_steps()
        elif count == self._current:
            return True
        elif count != self._current + 1:
            raise _lost_count(self._current, count)
        self._next_step()
        return True

    def _begin_steps(self) -> None:
        self._state.begin_steps()
        if self._prompts:
            self._prompts.send_again()
        if self._finished < self._last:
            self._run.clear_summary()
            has_returned = self._state.noted.get("has_returned")
            if has_returned and trainer_state.is_the_projects(self._trainer, "fit"):
                print(
                    "raykeep: warning: the trainer's fit has returned in the run's last step, so "
                    "the variables that it assigns begin anew, as they do in verl's own resume",
                    file=sys.stderr,
                )

    def _next_step(self, *, has_returned: bool = False) -> None:
        """Finish the step that is under way, if any, and begin the next."""
        from verl.utils.skip import SkipManager

        assert self._steps is not None
        trainer, expected = self._trainer, self._finished + 1
        self._until_a_request.close()
        if self._current is not None:
            self._note(has_returned=has_returned)
            expected += 1
        self._current = None
        if next(self._steps, None) is None:
            self._rows.end()
            raise Finished
        self._current = trainer.global_steps = self._finished + 1
        SkipManager.set_step(self._current)
        self._rows.begin_step()
        if self._is_v1 and expected < self._current == self._last:
            # V1 has already decided that this is not its last step, which saves and validates.
            settings = trainer.config.trainer
            due = {key: 1 for key in ("save_freq", "test_freq") if settings[key] > 0}
            self._until_a_request.enter_context(_set(settings, **due))

    def _note(self, *, has_returned: bool = False) -> None:
        if not self._is_v1:
            self._rows.log_batches(self._batches.taken - self._taken)
            self._taken = self._batches.taken
        self._state.note(has_returned=has_returned)

    def _skip(self, step: int) -> None:
        """Drop the prompts of a step that a rollback has blamed for a divergence."""
        self._trainer.global_steps = self._before + step + 1
        self._rows.begin_step()
        if self._prompts:
            self._prompts.drop_a_batch()
        else:
            self._batches.drop(self._rows.batches_before_the_rollback(step))
        self._note()

    def _log_here_too(
        self, _: Any, log: Callable[..., None], data: Any, step: int, *args: Any, **kwargs: Any
    ) -> None:
        log(data, self._log(data, step), *args, **kwargs)

    def _log(self, data: dict[str, Any], step: int) -> int:
        """Add verl's metrics to the run's, and return the step that they belong to."""
        if self._current is not None:
            if step > self._current + 1:
                raise _lost_count(self._current, step)
            self._rows.log(data)
            return step
        if step > max(self._first, self._finished):
            raise _lost_count(self._finished, step)
        if self._settings.get("val_only"):
            self._rows.log(data)
        elif self._finished == self._first:
            self._rows.log_before_training(data)
        return max(step, self._finished)


def _hook(trainer: Any, **hooks: Callable[..., Any]) -> None:
    """Have each hook called with the trainer and its method, in that method's place."""
    for name, hook in hooks.items():
        setattr(trainer, name, partial(hook, trainer, getattr(trainer, name)))


def _wrap(cls: type, **hooks: Callable[..., Any]) -> None:
    """Do as `_hook` does, for every instance of a class."""

    def wrapped(method: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            return hook(self, partial(method, self), *args, **kwargs)

        return call

    for name, hook in hooks.items():
        setattr(cls, name, wrapped(getattr(cls, name), hook))


def _set(section: Any, **values: Any) -> ExitStack:
    """Give a section of verl's config other values, until the returned stack is closed."""
    stack = ExitStack()
    for key, value in values.items():
        stack.callback(setattr, section, key, section[key])
        section[key] = value
    return stack


def _move_bars(trainer: Any, first: int, finished: int) -> None:
    from tqdm import tqdm

    for bar in list(tqdm._instances):  # type: ignore[attr-defined]
        if (bar.n, bar.total) == (first, trainer.total_training_steps):
            bar.n = bar.last_print_n = bar.initial = finished
            bar.refresh()


def _lost_count(known: int, count: int) -> raykeep.RaykeepError:
    return raykeep.RaykeepError(
        f"the trainer's global_steps has gone from {known} to {count}, and raykeep has not seen "
        "where a step ends. As verl's own does, `fit` must call self._load_checkpoint, and add 1 "
        "before its loop and after each step. Each step must then begin with a batch of "
        "self.train_dataloader, or in V1 with self.on_step_begin or self.step"
    )
