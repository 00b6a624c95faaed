"""Makes each of verl's steps one of the run's, and keeps what verl's driver holds between them."""

import itertools
import json
import math
from collections.abc import Callable, Iterator
from functools import partial, wraps
from pathlib import Path
from typing import Any

import raykeep
from raykeep.integrations.verl.checkpoints import Checkpoints
from raykeep.integrations.verl.prompts import WaitingPrompts
from raykeep.util.log import ignoring

_STEP = "training/global_step"


class Loop:
    """verl counts its steps from 1. Those of a checkpoint of its own come before the run's."""

    _trainer: Any
    _before: int

    def __init__(self, run: raykeep.Run, settings: Any) -> None:
        """`settings` is the `trainer` section of verl's config."""
        self._run = run
        self._settings = settings
        run_id = json.loads((run.path / "run.json").read_bytes())["id"]
        self._checkpoints = Checkpoints(Path(settings.default_local_dir), run_id)
        self._steps: Iterator[int] | None = None
        self._prompts: WaitingPrompts | None = None
        self._in_step = False
        self._has_batches = False  # the loader has given some, in this launch or an earlier one

    def state_dict(self) -> dict[str, Any]:
        controller = getattr(self._trainer, "kl_ctrl_in_reward", None)
        has_batches = self._has_batches or getattr(self._trainer, "train_dataloader_it", None)
        loader = self._trainer.train_dataloader.state_dict() if has_batches else None
        return {
            "loader": loader,
            "kl": vars(controller) if controller else None,
            "before": self._before,
            "prompts": self._prompts.rows if self._prompts else {},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("before", self._before) != self._before:  # after a rollback to step 0
            raise raykeep.RaykeepError(
                f"this run began after verl's step {state['before']}, and verl has now loaded its "
                f"own checkpoint of step {self._before}; move the later ones out of its way"
            )
        if state["loader"] is not None:
            self._trainer.train_dataloader.load_state_dict(state["loader"])
            self._has_batches = True
        if state["kl"] is not None:
            vars(self._trainer.kl_ctrl_in_reward).update(state["kl"])
        if self._prompts:
            self._prompts.restore(state.get("prompts", {}))

    def on_change(self, old: object, new: object) -> None:
        """Keep all, since no setting of the loader or of the KL controller may change."""

    def make_way_for_verls_saves(self) -> None:
        settings, step = self._settings, self._run.step
        if step:
            step += self._steps_before_the_run()
        else:
            step = self._checkpoints.step_to_begin_after(
                settings.resume_mode, settings.resume_from_path
            )
        self._make_way_after(step, settings.total_training_steps or math.inf)

    def _make_way_after(self, step: int, last: float) -> None:
        if self._settings.save_freq > 0 and step < last and not self._settings.get("val_only"):
            self._checkpoints.make_way_after(step)

    def take_over(self, trainer_class: Any, *, is_v1: bool) -> None:
        from verl.utils.tracking import Tracking

        load_checkpoint, log = trainer_class._load_checkpoint, Tracking.log
        save_checkpoint = trainer_class._save_checkpoint

        def begin(trainer: Any) -> None:
            self._trainer = trainer
            if not self._run.step:
                load_checkpoint(trainer)
            if is_v1:  # whose setup may create more actors yet
                trainer.global_steps = trainer.global_steps if not self._run.step else 0
                trainer.on_init_end = partial(self._begin_and, trainer.on_init_end)
            else:
                self._begin(is_v1=False)

        def save(trainer: Any) -> None:
            self._checkpoints.before_saving(trainer.global_steps)
            save_checkpoint(trainer)

        @wraps(log)
        def log_here_too(tracking: Any, data: dict[str, Any], step: int, **others: Any) -> None:
            log(tracking, data, step, **others)
            self._log(data)

        trainer_class._load_checkpoint, Tracking.log = begin, log_here_too
        trainer_class._save_checkpoint = save

    def _begin_and(self, on_init_end: Callable[[], None]) -> None:
        trainer = self._trainer
        prompts = self._prompts = WaitingPrompts(trainer)
        prompts.refresh()
        reissue, fit = trainer._reissue_inflight_prompts, trainer.fit

        def reissue_all(*args: Any, **kwargs: Any) -> Any:
            count = reissue(*args, **kwargs)
            prompts.send_again()
            return count

        def fit_and_finish(*args: Any, **kwargs: Any) -> None:
            fit(*args, **kwargs)
            self.finish()  # while the queue is still there

        trainer._submit_batch_to_rollout = partial(prompts.submit, trainer._submit_batch_to_rollout)
        trainer._reissue_inflight_prompts, trainer.fit = reissue_all, fit_and_finish
        self._begin(is_v1=True)
        on_init_end()

    def _begin(self, *, is_v1: bool) -> None:
        run, trainer = self._run, self._trainer
        before = self._before = self._steps_before_the_run() if run.step else trainer.global_steps
        per_epoch = trainer.steps_per_epoch if is_v1 else len(trainer.train_dataloader)
        last = min(trainer.total_training_steps, per_epoch * trainer.config.trainer.total_epochs)
        run.keep("verl", self)
        run.transient("*")  # a checkout of verl would count as the user's script
        self._steps = run.steps(max(last - before, 0), progress=False)
        trainer.global_steps = before + run.step
        self._make_way_after(trainer.global_steps, last)  # the resume may have gone further back
        if run.step and not trainer.config.trainer.get("val_only"):
            trainer.config.trainer.val_before_train = False
        if is_v1:
            trainer.on_step_begin = partial(self._next_step_and, trainer.on_step_begin)
        else:
            trainer.train_dataloader = _Loader(trainer.train_dataloader, self)

    def _steps_before_the_run(self) -> int:
        with (self._run.path / "metrics.jsonl").open() as rows:
            return int(json.loads(rows.readline())[_STEP]) - 1

    def next_step(self) -> None:
        """Finish the step that is under way, if any, and begin the next."""
        assert self._steps is not None
        if self._prompts:
            self._prompts.refresh()
        self._in_step = next(self._steps, None) is not None
        if not self._in_step:
            raise Finished
        self._has_batches = True

    def _next_step_and(self, on_step_begin: Callable[[], None]) -> None:
        self.next_step()
        on_step_begin()

    def is_at_an_epochs_end(self) -> bool:
        return bool((self._trainer.global_steps - 1) % len(self._trainer.train_dataloader) == 0)

    def finish(self) -> bool:
        """Finish the last step, and say whether the run has trained."""
        if self._in_step:
            with ignoring(Finished):
                self.next_step()
            self._in_step = False
        return self._run.step > 0

    def _log(self, data: dict[str, Any]) -> None:
        for key, value in data.items():
            with ignoring(raykeep.RaykeepError):  # a table or an image, for verl's own loggers
                self._run.log(**{key: value})


class Finished(Exception):
    """verl's loop would go past the last step, as when a finished run is started again."""


class _Loader:
    """The legacy trainer's loop is over its loader, so a step ends when it asks for a batch."""

    def __init__(self, loader: Any, loop: Loop) -> None:
        self._loader = loader
        self._loop = loop

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._loop.next_step()
        batches = iter(self._loader)
        # One that was stored after an epoch's last batch has yet to notice that epoch's end.
        first = next(batches, None)
        for batch in self._loader if first is None else itertools.chain([first], batches):
            yield batch
            if not self._loop.is_at_an_epochs_end():  # or the next epoch's start finishes the step
                self._loop.next_step()
