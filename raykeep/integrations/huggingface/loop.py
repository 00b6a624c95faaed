"""Follows the Trainer's loop, and saves or restores its state where it fetches a step's batches.

That point comes after all that belongs to the step before: its log, its evaluation, the Trainer's
own save and an epoch's end. A restart has the Trainer resume from a checkpoint that holds nothing
but a step's number, so that its loop counts from there, and loads the real state at that point.
"""

import copy
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from raykeep import RaykeepError
from raykeep.integrations.huggingface import own_checkpoints, support
from raykeep.integrations.patching import find, wrap
from raykeep.launch.checkpointed import SAVE, VALIDATION
from raykeep.launch.stepped import Batches, Described, Stepped, Unsaveable
from raykeep.util.log import ignored

_PLAIN = type(None), bool, int, float, str
_OF_THE_START = "state", "control", "_globalstep_last_logged"
_FOR_CALLBACKS = "global_step", "epoch", "best_metric", "num_input_tokens_seen", "total_flos"


class _HasFinished(BaseException):
    """Leaves the Trainer's loop, once the state of a finished training has been loaded."""


class Loop:
    """`began_from` is the Trainer's own checkpoint that a first start resumes from, if any."""

    _batches: Batches

    def __init__(self, run: Stepped, trainer: Any, began_from: Any) -> None:
        self._run, self._trainer, self._began_from = run, trainer, began_from
        self._notes = run.notes  # of the state that is to be loaded
        self._patches, self._until_loaded = ExitStack(), ExitStack()
        self._per_epoch = self._next_epoch = self._skipped = self._total = 0
        self._finished: int | None = None  # the steps at the last save; None before the first
        self._is_kept = True
        self._as_given = {id(each): _plain_values(each) for each in (trainer, trainer.args)}
        self._loss = self._loss_to_add = None  # since the last log, which an older loop keeps local
        self._output: Any = None

    def train(self, train_from: Callable[[Any], Any]) -> Any:
        with self._patches, self._until_loaded:
            self._follow()
            try:
                self._output = train_from(self._resume() if self._notes else self._began_from)
            except _HasFinished as end:
                ignored(end)
                self._end_the_reports()
                return self._output
            if self._is_kept and self._finished is not None:
                step = self._trainer.state.global_step
                if step < self._total and self._run.is_stopping():
                    self._run.stop()  # a callback has answered the same signal, and it is not over
                self._run.save_the_end(step, self._describe())
        return self._output

    def _follow(self) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        for owner, name, wrapper in [
            (trainer, "set_initial_training_values", self._note_the_sizes),
            (handler, "on_train_begin", self._on_train_begin),
            (handler, "on_epoch_begin", self._on_epoch_begin),
            (trainer, "get_batch_samples", self._get_batch_samples),
            (trainer, "_maybe_log_save_evaluate", self._after_a_step),
            (trainer, "_save_checkpoint", partial(self._timed, SAVE)),
            (trainer, "_evaluate", partial(self._timed, VALIDATION)),
        ]:
            self._patches.enter_context(wrap(owner, name, wrapper))  # type: ignore[arg-type]

    def _resume(self) -> str:
        """Return a checkpoint that sets the loop's counters, and keep the Trainer from loading it.

        Its step is the one from which the Trainer works out the right epoch and place in it.
        """
        assert self._notes is not None
        trainer, args, notes = self._trainer, self._trainer.args, self._notes
        library = find("transformers.trainer:")
        folder = self._patches.enter_context(tempfile.TemporaryDirectory(prefix="raykeep-"))

        def write(per_epoch: int) -> None:
            state = library.TrainerState(train_batch_size=trainer._train_batch_size)
            state.compute_steps(args, self._total)
            state.global_step = notes["epoch"] * per_epoch + notes["steps_in_epoch"]
            state.save_to_json(str(Path(folder, library.TRAINER_STATE_NAME)))

        def unless_ours(load: Callable[..., Any], *given: Any, **named: Any) -> Any:
            is_ours = any(each is folder for each in (*given, *named.values()))
            return None if is_ours else load(*given, **named)

        self._write_the_step = write
        write(0)
        for name in support.LOADERS.split():
            self._patches.enter_context(wrap(trainer, name, unless_ours))
        self._patches.enter_context(wrap(library, "deepspeed_load_checkpoint", unless_ours))
        for owner, name, value in [
            (trainer, "_load_callback_state", lambda: None),
            (trainer, "get_resumed_dataloader", lambda *_: ()),
            (library, "skip_first_batches", lambda *_: ()),
            (args, "ignore_data_skip", False),
        ]:
            if hasattr(owner, name):
                self._until_loaded.enter_context(patch.object(owner, name, value))
        return folder

    def _note_the_sizes(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        sizes = compute(*args, **kwargs)
        self._per_epoch, self._total = sizes[1], sizes[-1]
        if 0 < self._total <= (step := self._run.step) and not self._run.has_finished:
            raise RaykeepError(
                f"{self._run.path} has made {step} steps, so it cannot end at {self._total}"
            )
        if self._notes:
            self._write_the_step(self._per_epoch)
        return sizes

    def _on_train_begin(
        self, begin: Callable[..., Any], args: Any, state: Any, control: Any
    ) -> Any:
        self._next_epoch, steps = divmod(state.global_step, self._per_epoch)
        self._skipped = steps * args.gradient_accumulation_steps * (not args.ignore_data_skip)
        self._batches = Batches(self._trainer.callback_handler.train_dataloader)
        self._patches.callback(self._batches.close)
        if self._notes:
            vars(state).update(self._notes["state"])
        control = begin(args, state, control)
        if self._notes:
            self._until_loaded.enter_context(patch.object(args, "eval_on_start", False))
        return control

    def _on_epoch_begin(self, begin: Callable[..., Any], *args: Any) -> Any:
        control = begin(*args)
        self._batches.before_an_epoch(self._next_epoch, self._skipped)
        self._next_epoch, self._skipped = self._next_epoch + 1, 0
        return control

    def _get_batch_samples(
        self, get: Callable[..., Any], iterator: Iterator[Any], *args: Any
    ) -> Any:
        self._batches.follow(iterator)
        if not self._is_kept:
            return get(self._batches, *args)
        step = self._trainer.state.global_step
        try:
            if self._finished is None:
                self._begin(step)
            elif step != self._finished and self._has_a_step_to_come():
                self._finished = step
                self._run.between_steps(step, self._total, self._describe)
        except Unsaveable as error:
            ignored(error)
            self._is_kept = False
            has_begun = self._finished is not None
            own_checkpoints.follow(self._run, self._trainer, [str(error)], step, saves=has_begun)
        return get(self._batches, *args)

    def _has_a_step_to_come(self) -> bool:
        """An older loop asks once more after an epoch's last step, and before that epoch's end."""
        steps, rest = divmod(self._batches.taken, self._trainer.args.gradient_accumulation_steps)
        return not (self._batches.has_ended or rest) and steps < self._per_epoch

    def _begin(self, step: int) -> None:
        trainer = self._trainer
        self._until_loaded.close()
        # What the Trainer's start has set depends on the step from which it went on.
        always = {*_OF_THE_START, *self._changes_in(trainer), *self._show_the_callbacks()}
        loader = trainer.callback_handler.train_dataloader
        if not self._notes and support.miscounts_on_a_resume(
            trainer, loader, self._per_epoch, self._total
        ):
            raise Unsaveable(
                "transformers before 4.57 drops an epoch's short last step on a resume"
            )
        more = self._run.keep(trainer, support.transient_in(trainer), always, self._batches, step)
        self._finished = trainer.state.global_step
        if more is not None:
            changed, self._loss_to_add, output = more
            vars(trainer.args).update(changed)
            if self._run.has_finished:
                self._output = find("transformers.trainer_utils:TrainOutput")(*output)
                if self._run.rank == 0:
                    steps = f"{self._finished} of {self._total} steps"
                    print(f"raykeep: this training had ended after {steps}", file=sys.stderr)
                raise _HasFinished

    def _changes_in(self, owner: Any) -> dict[str, Any]:
        before, now = self._as_given[id(owner)], _plain_values(owner)
        return {name: e for name, e in now.items() if repr(before.get(name, ...)) != repr(e)}

    def _show_the_callbacks(self) -> Iterator[str]:
        """Make each an attribute of the Trainer, to be kept with it. Yields the stateful ones."""
        counts, stateful = Counter[str](), find("transformers.trainer_callback:ExportableState")
        for each in self._trainer.callback_handler.callbacks:
            if not support.is_of_the_process(each):
                counts[name := type(each).__name__] += 1
                name = f"<{name}{f' {counts[name]}' * (counts[name] > 1)}>"
                vars(self._trainer)[name] = each
                self._patches.callback(vars(self._trainer).pop, name, None)
                if isinstance(each, stateful):  # which the Trainer may have loaded
                    yield name

    def _describe(self) -> Described:
        trainer, changed = self._trainer, self._changes_in(self._trainer.args)
        steps = self._batches.taken // trainer.args.gradient_accumulation_steps
        state = {name: getattr(trainer.state, name) for name in _FOR_CALLBACKS}
        notes = {
            "epoch": 0 if self._output else self._batches.epoch,
            "steps_in_epoch": 0 if self._output else steps,
            "state": json.loads(json.dumps(state, default=float)),
            "has_ended_early": trainer.state.global_step < self._total,
            "began_from": support.full_path(
                (self._notes or {}).get("began_from", self._began_from)
            ),
        }
        loss = None if self._loss is None or hasattr(trainer, "_tr_loss") else float(self._loss)
        return (changed, loss, self._output and tuple(self._output)), notes

    def _after_a_step(
        self, report: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._loss_to_add is not None:
            loss += self._loss_to_add
        self._loss, self._loss_to_add = loss, None
        return report(loss, *args, **kwargs)

    def _timed(self, what: str, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._run.doing(what):
            return work(*args, **kwargs)

    def _end_the_reports(self) -> None:
        """Close the bars and trackers. The other callbacks saw the end in an earlier start."""
        handler = copy.copy(self._trainer.callback_handler)
        handler.callbacks = [*filter(support.is_of_the_process, handler.callbacks)]
        handler.on_train_end(self._trainer.args, self._trainer.state, self._trainer.control)


def _plain_values(owner: Any) -> dict[str, Any]:
    return {name: each for name, each in vars(owner).items() if type(each) in _PLAIN}
