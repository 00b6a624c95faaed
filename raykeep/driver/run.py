"""Defines the `Run` that `raykeep.start` yields, and drives its loop."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from raykeep.checkpoint.stateful import is_stateful
from raykeep.driver.actor_manager import ActorManager
from raykeep.driver.callbacks.base import Loop, RunCallback
from raykeep.driver.carried_refs import CarriedRefs
from raykeep.driver.claim import Claim
from raykeep.driver.commit import StepCommitter, packed_state
from raykeep.driver.loop_state import Epochs, Held
from raykeep.driver.resume import Resumed
from raykeep.driver.stop_handler import LoopPhase, StopHandler, Stopped
from raykeep.errors import RaykeepError
from raykeep.store.incidents import charge_going_back
from raykeep.store.metrics import plain
from raykeep.store.states import RunState
from raykeep.supervisor.postmortem import close_earlier_incidents
from raykeep.weights import versions

T = TypeVar("T")
_SAVE_MARGIN = 1.5


class Run:
    """One job's steps, its metrics, and the driver's own state. `raykeep.start` makes it."""

    def __init__(
        self,
        claim: Claim,
        actors: ActorManager,
        stop_handler: StopHandler,
        callbacks: Sequence[RunCallback],
        carried: CarriedRefs,
        keep: int,
    ) -> None:
        self._carried = carried
        self._claim = claim
        self._actors = actors
        self._stop_handler = stop_handler
        self._callbacks = callbacks
        self._keep = keep
        self._kept: dict[str, Any] = {}
        self._step = claim.mark.step if claim.mark else 0
        self._total: int | None = None
        self._row: dict[str, Any] | None = None  # of the step that is under way

    @property
    def path(self) -> Path:
        """The run folder."""
        return self._claim.folder.path

    @property
    def step(self) -> int:
        """How many steps are finished, those of earlier launches included."""
        return self._step

    def keep(self, name: str, state: T) -> T:
        """Save `state.state_dict()` with each finished step, and load it on a resume."""
        if self._total is not None:
            raise RaykeepError(f"keep {name!r} before run.steps, which is where it is restored")
        if name in self._kept:
            raise RaykeepError(f"this run already keeps something named {name!r}")
        if not is_stateful(state):
            raise RaykeepError(f"{name!r} cannot be kept: it needs state_dict and load_state_dict")
        packed_state(name, state)
        self._kept[name] = state
        return state

    def hold(self, name: str, value: Any = None) -> Held:
        """Return an object whose `value` goes from step to step, and comes back on a resume.

        It may hold refs, such as that of a rollout for the next step. A step's end waits for those.
        """
        return self.keep(name, Held(value))

    def epochs(
        self, loader: Any, count: int, *, progress: bool = True
    ) -> Iterator[tuple[int, Any]]:
        """In place of `steps`: yield the epoch and the batch of each step, for `count` epochs."""
        if not isinstance(loader, Sized) or not isinstance(loader, Iterable):
            raise RaykeepError(f"run.epochs needs a loader that has a len(), not {loader!r:.60}")
        if isinstance(count, bool) or not isinstance(count, int) or count < 0:
            raise RaykeepError(f"run.epochs needs a whole number of epochs, not {count!r}")
        epochs = self.keep("the loader of run.epochs", Epochs(loader))
        return (epochs.next() for _ in self.steps(count * len(loader), progress=progress))

    def steps(self, total: int, *, progress: bool = True) -> Iterator[int]:
        """Count from the first unfinished step up to `total`. On a resume, restore first.

        A step is finished when the loop asks for the next, so one left by `break` is not.
        """
        if isinstance(total, bool) or not isinstance(total, int) or total < 0:
            raise RaykeepError(f"run.steps needs a whole number of steps, not {total!r}")
        if self._total is not None:
            raise RaykeepError(
                "a run has one loop: call run.steps once, with the total, or else run.epochs"
            )
        self._total = total
        committer = StepCommitter(self._claim, self._actors, self._kept, self._keep, self._carried)
        resumed = committer.begin(total) or Resumed(None, "no step lost")
        self._step = self._claim.mark.step if self._claim.mark else 0
        self._claim.update(steps=max(total, self._step), check=resumed.check)
        folder, launch, lost = self._claim.folder, self._claim.info.launch, resumed.steps_lost
        close_earlier_incidents(folder, launch, self._step, resumed.check, resumed.verdict, lost)
        if resumed.went_back:
            charge_going_back(folder, range(self._step, self._step + lost))
        for callback in self._callbacks:
            callback.on_loop_start(Loop(self._step, total, progress))
        return self._loop(total, committer)

    def log(self, **values: Any) -> None:
        """Add to this step's row of `metrics.jsonl`, or outside the loop to the run's summary."""
        checked = {}
        for key, value in values.items():
            try:
                checked[key] = plain(value)
            except TypeError as error:
                raise RaykeepError(f"{key} cannot be logged: {error}") from error
        if self._row is None:
            self._claim.update(summary=self._claim.info.summary | checked)
        elif checked.pop("step", self._step) == self._step:
            self._row |= checked
        else:
            raise RaykeepError("`step` is the run's own count; log that value under another name")

    def checkpoint(self) -> bool:
        """Save every actor now, after its calls so far. It shortens the next recovery.

        False if a save failed. That is reported and tried again, and nothing is lost meanwhile.
        """
        return self._actors.save(self._actors.names)

    def _loop(self, total: int, committer: StepCommitter) -> Iterator[int]:
        try:
            while True:
                for callback in self._callbacks:
                    callback.between_steps(self._step)
                if self._step >= total:
                    break
                self._begin_step(committer)
                row = self._row = {}
                yield self._step
                self._finish_step(committer, row)
            self._end_on_a_snapshot(committer)
        finally:
            self._leave_loop()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._claim.folder.unwritable(error) from error

    def _begin_step(self, committer: StepCommitter) -> None:
        try:
            self._stop_handler.enter(LoopPhase.STEP)
        except Stopped:
            self._end_on_a_snapshot(committer)
            raise

    def _end_on_a_snapshot(self, committer: StepCommitter) -> None:
        """Leave the run so that it resumes with no replay, unless a stop has no time for that."""
        self._row = None
        self._stop_handler.enter(LoopPhase.FINISHING)
        if (spare := self._stop_handler.seconds_left() - _SAVE_MARGIN * committer.save_seconds) > 0:
            with self._writing():
                versions.retire(self._claim.folder, committer.end_on_a_snapshot(spare))

    def _finish_step(self, committer: StepCommitter, row: dict[str, Any]) -> None:
        for callback in self._callbacks:
            callback.before_commit()
        self._stop_handler.raise_if_failed()
        with self._writing():
            unneeded = committer.commit(self._step, row)
        self._step += 1
        versions.retire(self._claim.folder, unneeded)
        for callback in self._callbacks:
            callback.after_step(self._step, row)

    def _leave_loop(self) -> None:
        self._row = None
        for callback in self._callbacks:
            callback.on_loop_end()

    def _end_block(self) -> None:
        for callback in self._callbacks:
            callback.on_block_end(self._kept)

    def _close(self) -> RunState:
        """Leave the loop, and return the state that the run is in if its block has ended well."""
        self._leave_loop()
        return RunState.STOPPED if self._step < (self._total or 0) else RunState.FINISHED
