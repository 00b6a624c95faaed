"""Ends a command that `raykeep doctor` runs, just before it would train."""

import os
from typing import Any, NoReturn

from raykeep.store import launching
from raykeep.store.launching import Launch
from raykeep.util.imported import imported


def launch_plan(plan: object) -> NoReturn:
    """Take the place of `raykeep.start`, before that has touched the script's run folder."""
    end_with(launching.ACTORS, launching.OF_A_SCRIPT)


def end_at_an_optimizer() -> None:
    """With transformers, it may be for the Trainer, so the script goes on until an update."""
    from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

    init = Optimizer.__init__

    def end(*args: Any, **kwargs: Any) -> NoReturn:
        end_with(launching.RESTARTS, "it makes an optimizer outside any trainer that raykeep knows")

    def make(*args: Any, **kwargs: Any) -> None:
        (init if imported("transformers") else end)(*args, **kwargs)

    register_optimizer_step_pre_hook(end)
    Optimizer.__init__ = make  # type: ignore[method-assign]


def end_with(level: str, reason: str, *problems: tuple[str, str]) -> NoReturn:
    launch = Launch.of_this_process()
    assert launch is not None
    launching.write_level(launch, level, reason, [*map(list, problems)])
    # To the process group, so that a script's next command does not begin.
    os.killpg(0, 9)
    raise SystemExit(1)
