"""Defines the `Run` that `raykeep.start` yields, and drives its loop."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from pathlib import Path
from typing import Any, TypeVar, cast

from raykeep.checkpoint.stateful import is_stateful
from raykeep.driver.hooks.base import Loop, RunHook
from raykeep.driver.launch.parts import LaunchParts
from raykeep.driver.launch.stop_handler import LoopPhase, Stopped
from raykeep.driver.steps.carried_refs import CarriedRefs
from raykeep.driver.steps.commit import StepCommitter, packed_state
from raykeep.driver.steps.resume import Resumed
from raykeep.driver.variables.keeper import VariableKeeper
from raykeep.driver.variables.loop_state import Epochs, Held, InPlace
from raykeep.errors import RaykeepError
from raykeep.history.postmortem import close_earlier_incidents
from raykeep.rules.health import StepLog
from raykeep.store.incidents import charge_going_back
from raykeep.store.metrics import is_finite, plain
from raykeep.store.states import RunState
from raykeep.weights import versions

T = TypeVar("T")
OnChange = Callable[[dict[str, Any], dict[str, Any]], object]
_SAVE_MARGIN = 1.5


class Run:
    """One job's steps, its metrics, and the driver's own state. `raykeep.start` makes it."""

    def __init__(self, parts: LaunchParts, hooks: Sequence[RunHook], carried: CarriedRefs) -> None:
        claim = self._claim = parts.claim
        self._actors = parts.actors
        self._stop_handler = parts.stop_handler
        self._hooks = hooks
        self._kept: dict[str, Any] = {}
        self._committer = StepCommitter(parts, self._kept, carried)
        self._variables = VariableKeeper(
            claim.folder.versions, self._kept, carried.calls_of_this_thread
        )
        self._step = claim.mark.step if claim.mark else 0
        self._total: int | None = None
        self._log: StepLog | None = None  # of the step that is under way

    @property
    def path(self) -> Path:
        """The run folder."""
        return self._claim.folder.path

    @property
    def step(self) -> int:
        """How many steps are finished, those of earlier launches included."""
        return self._step

    def keep(self, name: str, state: T, *, on_change: OnChange | None = None) -> T:
        """Save an object's state with each finished step, and restore it in place on a resume.

        It takes an object with a `state_dict`, a container, an array or a random generator, and
        returns it. For an iterator it returns one to use in its place, which counts the items.
        `on_change` stands in for the object's own method of that name.
        """
        if self._total is not None:
            raise RaykeepError(f"keep {name!r} before run.steps, which is where it is restored")
        if name in self._kept or name in self._variables.iterators.by_name:
            raise RaykeepError(f"this run already keeps something named {name!r}")
        if is_stateful(state) or InPlace.takes(state):
            kept = state if is_stateful(state) else InPlace(state)
            packed_state(name, kept)
            self._kept[name] = kept
            self._claim.on_change |= {name: on_change} if on_change else {}
            return state
        if isinstance(state, Iterator):
            return cast(T, self._variables.iterators.add(name, state))
        raise RaykeepError(
            f"{name!r} cannot be kept: it needs state_dict and load_state_dict, or must be a list, "
            "a dict, a set, an array, a random generator or an iterator. Put another in run.hold"
        )

    def transient(self, *names: str) -> None:
        """Say that these variables of the script are not state, so each launch has its own.

        A name may be a path, such as `self.cache`, or a glob pattern.
        """
        if self._total is not None:
            raise RaykeepError("call run.transient before run.steps")
        for name in names:
            if not isinstance(name, str) or not name:
                raise RaykeepError(f"run.transient takes the names of variables, not {name!r:.60}")
            self._variables.transient.patterns.append(name)

    def watch(self, name: str, value: object, *, refuse: str | None = None) -> None:
        """Keep what the steps change in an object, as if the loop had it in a variable `name`.

        With `refuse`, which says why and what to do, a step that changes it is refused instead.
        """
        if self._total is not None:
            raise RaykeepError("call run.watch before run.steps")
        self._variables.watch(name, value, refuse)

    def loop_is_in(self, package: str, *, advice: str = "") -> None:
        """Say that a trainer's library has the loop, and asks for the steps from inside it.

        The variables of its loop are then kept, and never its globals, even if it is a checkout.
        Its users cannot call `transient`, so `advice` is added to each refusal of a variable.
        """
        if self._total is not None:
            raise RaykeepError("call run.loop_is_in before run.steps")
        self._variables.loop_is_in(package, advice)

    def hold(self, name: str, value: Any = None, *, on_change: OnChange | None = None) -> Held:
        """Return an object whose `value` goes from step to step, and comes back on a resume.

        It may hold refs, such as that of a rollout for the next step. A step's end waits for those.
        """
        return self.keep(name, Held(value), on_change=on_change)

    def epochs(
        self, loader: Any, count: int, *, progress: bool = True
    ) -> Iterator[tuple[int, Any]]:
        """In place of `steps`: yield the epoch and the batch of each step, for `count` epochs."""
        if not isinstance(loader, Sized) or not isinstance(loader, Iterable):
            raise RaykeepError(f"run.epochs needs a loader that has a len(), not {loader!r:.60}")
        if isinstance(count, bool) or not isinstance(count, int) or count < 0:
            raise RaykeepError(f"run.epochs needs a whole number of epochs, not {count!r}")
        epochs = Epochs(loader, may_differ="run.epochs" in self._variables.transient.patterns)
        self.keep("the loader of run.epochs", epochs)
        steps = self.steps(count * len(loader), progress=progress, skip=lambda _: epochs.next())
        return (epochs.next() for _ in steps)

    def steps(
        self,
        total: int,
        *,
        first: int = 0,
        progress: bool = True,
        skip: Callable[[int], object] | None = None,
    ) -> Iterator[int]:
        """Count from the first unfinished step up to `total`. On a resume, restore first.

        A step is finished when the loop asks for the next, so one left by `break` is not.
        A new run counts from `first`, for training that goes on from a checkpoint of its own.

        A step that a rollback has blamed for a divergence is not yielded. `skip` is called with
        its number, to drop its batch from a loader.
        """
        for count in (total, first):
            if isinstance(count, bool) or not isinstance(count, int) or count < 0:
                raise RaykeepError(f"run.steps needs a whole number of steps, not {count!r}")
        if self._total is not None:
            raise RaykeepError(
                "a run has one loop: call run.steps once, with the total, or else run.epochs"
            )
        self._total = total
        self._resume(total, first)
        loop = Loop(self._step, total, progress)
        for hook in self._hooks:
            hook.on_loop_start(loop)
        return self._loop(loop, skip)

    def end_here(self) -> None:
        """Count the run as finished before its total, as when its data has run out.

        Call it after leaving the loop. The step that was left must not have trained anything.
        """
        if self._total is None:
            raise RaykeepError("run.end_here ends the loop of run.steps, which has not begun")
        with self._claim.folder.writing():
            self._committer.guard.act(self._step, is_last=True)
        self._end_on_a_snapshot()
        self._total = self._step
        self._claim.update(steps=self._step)

    def clear_summary(self) -> None:
        """Forget what has been logged outside the loop, in this launch and in earlier ones."""
        self._claim.update(summary={})

    def log(self, **values: Any) -> None:
        """Add to this step's row of `metrics.jsonl`, or outside the loop to the run's summary."""
        self._variables.release_if_left()
        checked = {}
        for key, value in values.items():
            try:
                checked[key] = plain(value)
            except TypeError as error:
                raise RaykeepError(f"{key} cannot be logged: {error}") from error
        if (log := self._log) is None:
            self._claim.update(summary=self._claim.info.summary | checked)
        elif checked.pop("step", self._step) == self._step:
            log.row |= checked
            log.not_finite -= checked.keys()
            log.not_finite |= {key for key in checked if not is_finite(values[key])}
        else:
            raise RaykeepError("`step` is the run's own count; log that value under another name")

    def snapshot(self, name: str) -> None:
        """Keep a snapshot of this step, once it is finished, until the name is used again."""
        self._variables.release_if_left()
        if self._log is None:
            raise RaykeepError("run.snapshot names a step, so call it inside the loop")
        self._committer.snapshots.require_name(name, self._log.names)
        if name not in self._log.names:
            self._log.names.append(name)

    def checkpoint(self) -> bool:
        """Save every actor now, after its calls so far. It shortens the next recovery.

        False if a save failed. That is reported and tried again, and nothing is lost meanwhile.
        """
        return self._actors.save(self._actors.names)

    def _resume(self, total: int, first: int) -> None:
        """Restore the actors and the script's variables if there is a mark, and record that."""
        self._variables.before_resume()
        resumed = self._committer.begin(total, first) or Resumed(None, "no step lost")
        point = self._claim.resume
        has_new_settings = point is not None and point.mark.changes < len(self._claim.info.changes)
        self._variables.after_resume(self._committer.variables, has_new_settings=has_new_settings)
        self._step = self._claim.mark.step if self._claim.mark else first
        self._claim.update(steps=max(total, self._step), check=resumed.check, first_step=self._step)
        folder, launch, lost = self._claim.folder, self._claim.info.launch, resumed.steps_lost
        close_earlier_incidents(folder, launch, self._step, resumed.check, resumed.verdict, lost)
        if resumed.went_back:
            charge_going_back(folder, range(self._step, self._step + lost))

    def _loop(self, loop: Loop, skip: Callable[[int], object] | None) -> Iterator[int]:
        skipped = self._committer.guard.skipped_steps()
        try:
            early = (rank.label for each in self._actors.roster.everyone() for rank in each.all())
            self._variables.begin(self._committer.with_values_of_refs, frozenset(early))
            while True:
                for hook in self._hooks:
                    hook.between_steps(self._step)
                if self._step >= loop.total:
                    break
                self._begin_step()
                log = self._log = StepLog(is_skipped=self._step in skipped)
                if not log.is_skipped:
                    yield self._step
                else:
                    log.row["skipped"] = True
                    if skip is not None:
                        skip(self._step)
                self._finish_step(loop, log)
            with self._claim.folder.writing():
                self._committer.guard.act(self._step, is_last=True)
            self._end_on_a_snapshot()
        finally:
            self._leave_loop()

    def _begin_step(self) -> None:
        try:
            self._stop_handler.enter(LoopPhase.STEP)
        except Stopped:
            self._end_on_a_snapshot()
            raise

    def _end_on_a_snapshot(self) -> None:
        """Leave the run so that it resumes with no replay, unless a stop has no time for that."""
        self._log = None
        self._stop_handler.enter(LoopPhase.FINISHING)
        spare = self._stop_handler.seconds_left() - _SAVE_MARGIN * self._committer.save_seconds
        if spare > 0:
            with self._claim.folder.writing():
                versions.retire(self._claim.folder, self._committer.end_on_a_snapshot(spare))

    def _finish_step(self, loop: Loop, log: StepLog) -> None:
        for hook in self._hooks:
            hook.before_commit()
        self._stop_handler.raise_if_failed()
        with self._claim.folder.writing():
            is_last = self._step + 1 == loop.total
            self._committer.variables = self._variables.end_step(is_last=is_last)
            unneeded = self._committer.commit(self._step, log)
        self._step += 1
        versions.retire(self._claim.folder, unneeded)
        for hook in self._hooks:
            hook.after_step(loop, self._step, log.row)
        with self._claim.folder.writing():
            self._committer.guard.act(self._step)

    def _leave_loop(self) -> None:
        self._log = None
        for hook in self._hooks:
            hook.on_loop_end()

    def _end_block(self) -> None:
        for hook in self._hooks:
            hook.on_block_end(self._kept)

    def _close(self) -> RunState:
        """Leave the loop, and return the state that the run is in if its block has ended well."""
        self._variables.close()
        self._leave_loop()
        return RunState.STOPPED if self._step < (self._total or 0) else RunState.FINISHED
