"""Adds `--resume-with` to a guarded command, and notices a resumed one that does nothing."""

import os
import shlex
from itertools import islice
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


class Choices:
    """The checkpoints that a start may be offered: the newest finished one, or all of those."""

    def __init__(self, config: ResumeConfig | None, *, lists_all: bool) -> None:
        self._config = config
        self._found: dict[str, tuple[checkpoints.Found, list[str]]] = {}  # and those passed over
        self._passed_over: list[str] = []
        if config is not None:
            finished = checkpoints.finished(config.pattern, self._passed_over)
            for each in islice(finished, None if lists_all else 1):
                name = checkpoints.name_of(each.path, config.pattern)
                self._found.setdefault(name, (each, [*self._passed_over]))
                self._passed_over.append(f"{each.path} (another node lacks it)")

    @property
    def names(self) -> list[str]:
        return [*self._found]

    def names_from(self, chosen: list[str] | None) -> list[str]:
        """Return the chosen one and those before it. With None, no other node has a say."""
        names = self.names
        if chosen is None:
            return names
        return names[names.index(chosen[0]) :] if chosen and chosen[0] in names else []

    def resumption(self, chosen: list[str] | None) -> Resumption:
        if self._config is None:
            return Resumption([], "")
        names = self.names_from(chosen)
        newest, passed_over = self._found[names[0]] if names else (None, self._passed_over)
        added = [word.replace("{}", str(newest.path)) for word in self._config.arguments if newest]
        text = f"with {shlex.join(added)}" if newest else "with no finished checkpoint"
        text += "".join(f"; passed over {each}" for each in passed_over[:3])
        return Resumption(added, text, _offer_of(newest) if newest else None)

    def anew(self) -> Resumption:
        """Offer none, as a new job must not resume an old one."""
        text = (
            f"starting anew, and not {self.resumption(None).text}, as no unfinished job is in this "
            "folder. To go on with one, give its --dir"
        )
        return Resumption([], text if self._found else "")


def _offer_of(found: checkpoints.Found) -> Offer:
    step = checkpoints.step_of(found.path)
    is_of_an_epoch = step is None and "epoch" in found.path.name.lower()
    return Offer(str(found.path), found.time, step, is_of_an_epoch)


def reason_to_go_on(earlier: Supervision | None) -> str | None:
    """Say why a first launch is to resume, if it is."""
    if os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
        return "after a requeue"
    is_unfinished = earlier is not None and earlier.state != RunState.FINISHED
    return "with this folder's job" if is_unfinished else None


def did_nothing(output: bytes, last_step: int | None) -> str | None:
    """Report a start that ended well with no step in its `output`, though earlier ones had some."""
    if not last_step or len(output) >= TAIL or shows_a_step(output.decode(errors="replace")):
        return None
    return (
        f"the job was started again and exited with status 0, but its output shows no step; the "
        f"last was {last_step}. Unless that was its end, it has not finished its training"
    )
