"""Defines the hooks through which a side concern follows a run."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from raykeep.errors import RaykeepError
from raykeep.util.log import ignoring
from raykeep.util.periodic import Periodic


class Loop(NamedTuple):
    """The loop that `run.steps` begins."""

    first: int  # how many steps earlier launches have finished
    total: int
    show_progress: bool


class RunHook:
    """The driver calls these on its own thread, in the order in which they stand here."""

    def on_launch(self) -> None:
        """Ray is connected and the watchdog created. The user's block is about to run."""

    def on_loop_start(self, loop: Loop) -> None:
        """`run.steps` has been called, and a resume has restored the state."""

    def between_steps(self, finished: int) -> None:
        """The next step is about to begin, or the last one is finished."""

    def before_commit(self) -> None:
        """A step has ended and is about to be committed."""

    def after_step(self, loop: Loop, finished: int, row: Mapping[str, Any]) -> None:
        """A step's mark is written. `row` has what it logged."""

    def on_loop_end(self) -> None:
        """The loop is left, in any way. This may be called twice, or with no loop at all."""

    def on_block_end(self, kept: Mapping[str, Any]) -> None:
        """The user's block has ended with no error. `kept` has what `run.keep` was given."""

    def on_block_error(self, error: Exception) -> None:
        """The user's block has raised this, and the actors are still alive."""

    def on_shutdown(self, *, loss_was_raised: bool) -> None:
        """The actors have been killed, and Ray is still connected."""


class PeriodicHook(RunHook):
    """Calls `task` on a thread of its own for as long as the launch lasts."""

    def __init__(self, name: str, seconds: float, task: Callable[[], object]) -> None:
        self._task = task
        self._periodic = Periodic(name, seconds, self._run_the_task)

    def on_launch(self) -> None:
        self._periodic.start()

    def on_shutdown(self, *, loss_was_raised: bool) -> None:
        self._periodic.stop()

    def _run_the_task(self) -> None:
        with ignoring(OSError, RaykeepError):  # the run itself reports a folder that fails
            self._task()
