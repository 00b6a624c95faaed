"""Takes over each call of the Hugging Face Trainer's `train`, and decides where it goes on from."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from raykeep import RaykeepError
from raykeep.integrations.huggingface import metrics, own_checkpoints, own_saves, support, tracking
from raykeep.integrations.huggingface.loop import Loop
from raykeep.launch import stepped
from raykeep.launch.stepped import Stepped
from raykeep.launch.training import ending_plainly

_training = threading.Lock()  # one that a callback runs inside another is left alone


def kept_train(
    train: Callable[..., Any],
    trainer: Any,
    resume_from_checkpoint: Any = None,
    trial: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def train_from(checkpoint: Any) -> Any:
        return train(trainer, checkpoint, trial, *args, **kwargs)

    with ending_plainly(), ExitStack() as stack:
        if not _training.acquire(blocking=False):
            return train_from(resume_from_checkpoint)
        stack.callback(_training.release)
        # A search draws other trials at each start, so none of them can go on.
        if trial is not None or not stepped.can_attach():
            return train_from(resume_from_checkpoint)
        name, reasons = support.name_of(trainer), support.reasons_against(trainer)
        run = Stepped(name, support.settings_of(trainer), support.CHANGEABLE, reasons)
        has_finished = False
        try:
            own_saves.stage_saves(trainer, run.budget)
            if run.rank == 0:
                metrics.follow(trainer, run.path)
                stack.enter_context(tracking.continued(trainer, run.path))
            if recorded := run.gather(run.own_checkpoint)[0]:
                run.forget()
                path, since = recorded
                latest = own_checkpoints.to_go_on_from(path, since, resume_from_checkpoint)
                given, reasons = run.gather((latest, reasons or run.earlier_reasons))[0]
            else:
                given = _own_checkpoint(run, trainer, resume_from_checkpoint)
            if reasons:
                own_checkpoints.follow(run, trainer, reasons, support.step_of(given))
                output = train_from(given)
            else:
                output = Loop(run, trainer, given).train(train_from)
            has_finished = True
        finally:
            run.close(has_finished=has_finished)
        return output


def _own_checkpoint(run: Stepped, trainer: Any, given: Any) -> Any:
    """Return the Trainer's checkpoint to begin from, unless raykeep's state is to be used.

    One beyond that state is from a training that has gone on without raykeep.
    """
    from transformers.trainer_utils import get_last_checkpoint

    if run.notes is None:
        return given
    folder = trainer.args.output_dir
    last = get_last_checkpoint(folder) if Path(folder).is_dir() else None
    asked, first = last if given is True else given or None, run.notes["began_from"]
    step = run.gather(support.step_of(asked))[0]
    # A callback may end a training to pause it, and the script then asks to go on.
    is_paused = run.has_finished and run.notes["has_ended_early"] and run.is_of_an_earlier_launch
    if step > run.reached + 1 or (is_paused and step > 0 and support.full_path(asked) != first):
        run.forget()
        return given
    is_usual = asked is None or support.full_path(asked) in (support.full_path(last), first)
    if not run.gather(is_usual or step >= run.reached)[0]:
        raise RaykeepError(
            f"{run.path} has reached step {run.reached}, and the script asks for {asked}. To go "
            "on, leave resume_from_checkpoint out; to go back to that one, give --dir a new folder"
        )
    return None
