"""Adds `--resume-with` to a guarded command, and notices a resumed one that does nothing."""

import os
import shlex
from typing import NamedTuple

from raykeep.diagnose.log_progress import shows_a_step
from raykeep.rules.restart_point import Offer
from raykeep.store.states import RunState
from raykeep.store.supervision import Supervision
from raykeep.supervisor import checkpoints
from raykeep.supervisor.config import ResumeConfig
from raykeep.supervisor.output import TAIL


class Resumption(NamedTuple):
    arguments: list[str]
    text: str  # such as "with no finished checkpoint"
    offer: Offer | None = None


def from_newest(config: ResumeConfig) -> Resumption:
    newest, passed_over = checkpoints.newest_finished(config.pattern)
    added = [word.replace("{}", str(newest.path)) for word in config.arguments if newest]
    text = f"with {shlex.join(added)}" if newest else "with no finished checkpoint"
    text += "".join(f"; passed over {each}" for each in passed_over[:3])
    return Resumption(added, text, _offer_of(newest) if newest else None)


def _offer_of(found: checkpoints.Found) -> Offer:
    step = checkpoints.step_of(found.path)
    is_of_an_epoch = step is None and "epoch" in found.path.name.lower()
    return Offer(str(found.path), found.time, step, is_of_an_epoch)


def at_first_launch(config: ResumeConfig, earlier: Supervision | None) -> Resumption:
    """Return the arguments to add, and what to say. A new job must not resume an old one."""
    resumption = from_newest(config)
    if os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
        return resumption._replace(text=f"going on after a requeue, {resumption.text}")
    if earlier is not None and earlier.state != RunState.FINISHED:
        return resumption._replace(text=f"going on with this folder's job, {resumption.text}")
    if resumption.arguments:
        return Resumption(
            [],
            f"starting anew, and not {resumption.text}, as no unfinished job is in this folder. "
            "To go on with one, give its --dir",
        )
    return Resumption([], "")


def did_nothing(output: bytes, last_step: int | None) -> str | None:
    """Report a start that ended well with no step in its `output`, though earlier ones had some."""
    if not last_step or len(output) >= TAIL or shows_a_step(output.decode(errors="replace")):
        return None
    return (
        f"the job was started again and exited with status 0, but its output shows no step; the "
        f"last was {last_step}. Unless that was its end, it has not finished its training"
    )
