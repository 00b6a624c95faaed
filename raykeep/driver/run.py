"""The `Run` that `raykeep.start` yields."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from raykeep import pickling
from raykeep.calls.serialization import Packed, pack, storable, unpack
from raykeep.checkpoint.stateful import is_stateful
from raykeep.driver.actor_manager import ActorManager
from raykeep.driver.callbacks.drill import Drilled
from raykeep.driver.callbacks.memory_creep import MemoryCare
from raykeep.driver.callbacks.progress import Progress, say
from raykeep.driver.claim import Claim
from raykeep.driver.stop_handler import LoopPhase, StopHandler
from raykeep.errors import RaykeepError
from raykeep.state import rng
from raykeep.store.mark import Mark, read_driver_state, write_mark
from raykeep.store.metrics import Metrics, plain
from raykeep.store.timings import StepClock
from raykeep.supervisor.postmortem import close_earlier_incidents
from raykeep.weights import versions

T = TypeVar("T")


class Run:
    """One job's steps, its metrics, and the driver's own state. `raykeep.start` makes it."""

    def __init__(
        self, claim: Claim, actors: ActorManager, stopping: StopHandler, drilled: Drilled | None
    ) -> None:
        self._drilled = drilled
        self._stopping = stopping
        self._claim = claim
        self._actors = actors
        self._memory_care = MemoryCare(actors.launch, actors)
        self._kept: dict[str, Any] = {}
        self._step = claim.mark.step if claim.mark else 0
        self._total: int | None = None
        self._early: list[str] = []
        self._row: dict[str, Any] | None = None
        self._progress: Progress | None = None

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
        _state_of(name, state)
        self._kept[name] = state
        return state

    def steps(self, total: int, *, progress: bool = True) -> Iterator[int]:
        """Count from the first unfinished step up to `total`. On a resume, restore first.

        A step is finished when the loop asks for the next, so one left by `break` is not.
        """
        if isinstance(total, bool) or not isinstance(total, int) or total < 0:
            raise RaykeepError(f"run.steps needs a whole number of steps, not {total!r}")
        if self._total is not None:
            raise RaykeepError("a run has one loop: call run.steps once, with the total")
        self._total, self._early = total, self._actors.names
        mark = self._claim.mark
        self._actors.stand(self._step)
        if mark is not None:
            self._resume(mark, total)
        metrics = Metrics(self._claim.folder.metrics, mark.metrics_bytes if mark else 0)
        self._claim.update(steps=max(total, self._step))
        close_earlier_incidents(self._claim.folder, self._claim.info.launch, self._step)
        if progress and self._step < total:
            self._progress = Progress(self._step, total)
        return self._count(total, metrics)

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

    def _resume(self, mark: Mark, total: int) -> None:
        states, random_states = pickling.loads(read_driver_state(self._claim.folder))
        missing = [
            f"the actor {name!r}" for name in self._left_out(mark) if name not in mark.stateless
        ]
        missing += [f"run.keep({name!r}, ...)" for name in states if name not in self._kept]
        if missing:
            raise RaykeepError(
                f"{self.path} holds the state of {' and '.join(missing)}, which this script "
                "lacks before run.steps; put that back, or choose a new run folder"
            )
        if mark.step < total:
            say(f"resuming {self.path} after step {mark.step} of {total}")
        else:
            say(f"{self.path} has already finished {mark.step} steps; nothing to train")
        for warning in self._actors.rewind():
            say(warning)
        for name, state in states.items():
            self._kept[name].load_state_dict(unpack(state))
        rng.restore(random_states)

    def _left_out(self, mark: Mark) -> list[str]:
        return [name for name in mark.early if name not in self._actors.names]

    def _count(self, total: int, metrics: Metrics) -> Iterator[int]:
        clock = StepClock(self._claim.folder, self._claim.info.launch)
        try:
            while self._step < total:
                self._await_the_drill()
                self._stopping.enter(LoopPhase.STEP)
                row = self._row = {}
                yield self._step
                try:
                    self._finish_step(row, metrics)
                except OSError as error:
                    raise self._claim.folder.unwritable(error) from error
                clock.finished(self._step - 1)
                if self._progress is not None:
                    self._progress.show(self._step, row)
            self._await_the_drill()
            self._stopping.enter(LoopPhase.FINISHING)
        finally:
            self._leave_loop()

    def _await_the_drill(self) -> None:
        if self._drilled is not None:
            self._drilled.before(self._step)

    def _leave_loop(self) -> None:
        self._row = None
        if self._progress is not None:
            self._progress.close()

    def _finish_step(self, row: dict[str, Any], metrics: Metrics) -> None:
        folder, earlier = self._claim.folder, self._claim.mark
        # Listed first, so that what is published from now on is not judged by this mark.
        stored = versions.stored_names(folder.versions)
        standings = self._actors.stand(self._step + 1)
        needed = versions.held_in_this_process().union(*(s.versions for s in standings.values()))
        states = {name: _state_of(name, state) for name, state in self._kept.items()}
        positions = {name: standing.position for name, standing in standings.items()}
        ranks = self._actors.groups
        # An actor that this launch has not created yet keeps its place, and what it needs.
        for name in earlier.positions.keys() - {*positions, *earlier.early} if earlier else ():
            assert earlier is not None
            positions[name], needed = earlier.positions[name], needed.union(earlier.versions)
            ranks |= {name: earlier.ranks[name]} if name in earlier.ranks else {}
        mark = Mark(
            step=self._step + 1,
            positions=positions,
            early=self._early,
            unnamed=dict(self._actors.unnamed),
            versions=sorted(needed),
            metrics_bytes=metrics.append({"step": self._step, **row}),
            ranks=ranks,
            stateless=[name for name in self._early if standings[name].stateless],
        )
        write_mark(folder, self._claim.lease, mark, pickling.dumps((states, rng.capture())))
        self._step = mark.step
        versions.retire(folder, stored - needed)
        self._memory_care.after_step(self._step, self._total or 0)
        if self._step == self._total:  # so that it can go on at another number of ranks
            self._actors.save(self._actors.groups)

    def _close(self) -> str:
        """The state that the run is in if its block ends well."""
        self._leave_loop()
        return "stopped" if self._step < (self._total or 0) else "finished"


def _state_of(name: str, state: Any) -> Packed:
    try:
        return storable(pack(state.state_dict()))
    except Exception as error:
        raise RaykeepError(f"the state_dict of {name!r} cannot be saved: {error}") from error
