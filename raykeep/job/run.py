"""`raykeep.start`, and the `Run` that it yields."""

import os
import pickle
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import RayActorError

from raykeep.actor import generators, kept, launch, versions
from raykeep.actor.packing import Packed, pack, storable, unpack
from raykeep.checkpoint.staging import DEFAULT_BUDGET, parse_budget, parse_size
from raykeep.checkpoint.stateful import is_stateful
from raykeep.diagnose.errors import cause_of_exception
from raykeep.errors import ActorLost, RaykeepError
from raykeep.job import cluster
from raykeep.job.claim import Claim, claimed, unwritable
from raykeep.job.fleet import Fleet
from raykeep.job.memory_care import MemoryCare
from raykeep.job.notices import Notices, without_rays_death_messages
from raykeep.job.progress import Progress, say
from raykeep.job.roster import Roster
from raykeep.job.shared_folder import require_shared
from raykeep.store.folder import RunFolder
from raykeep.store.lease import Fenced
from raykeep.store.mark import Mark, read_driver_state, write_mark
from raykeep.store.metrics import Metrics, plain

T = TypeVar("T")


class Run:
    """One job's steps, its metrics, and the driver's own state. `raykeep.start` makes it."""

    def __init__(self, claim: Claim, roster: Roster) -> None:
        self._claim = claim
        self._roster = roster
        self._memory_care = MemoryCare(roster.launch, roster)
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
        self._total, self._early = total, self._roster.names
        mark = self._claim.mark
        self._roster.stand(self._step)
        if mark is not None:
            self._resume(mark, total)
        metrics = Metrics(self._claim.folder.metrics, mark.metrics_bytes if mark else 0)
        self._claim.update(steps=max(total, self._step))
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
        return self._roster.save(self._roster.names)

    def _resume(self, mark: Mark, total: int) -> None:
        states, random_states = pickle.loads(read_driver_state(self._claim.folder))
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
        for warning in self._roster.rewind():
            say(warning)
        for name, state in states.items():
            self._kept[name].load_state_dict(unpack(state))
        generators.restore(random_states)

    def _left_out(self, mark: Mark) -> list[str]:
        return [name for name in mark.early if name not in self._roster.names]

    def _count(self, total: int, metrics: Metrics) -> Iterator[int]:
        try:
            while self._step < total:
                row = self._row = {}
                yield self._step
                try:
                    self._finish_step(row, metrics)
                except OSError as error:
                    raise unwritable(self._claim.folder, error) from error
                if self._progress is not None:
                    self._progress.show(self._step, row)
        finally:
            self._leave_loop()

    def _leave_loop(self) -> None:
        self._row = None
        if self._progress is not None:
            self._progress.close()

    def _finish_step(self, row: dict[str, Any], metrics: Metrics) -> None:
        folder, earlier = self._claim.folder, self._claim.mark
        # Listed first, so that what is published from now on is not judged by this mark.
        stored = versions.stored_names(folder.versions)
        standings = self._roster.stand(self._step + 1)
        needed = versions.held_in_this_process().union(*(s.versions for s in standings.values()))
        states = {name: _state_of(name, state) for name, state in self._kept.items()}
        positions = {name: standing.position for name, standing in standings.items()}
        ranks = self._roster.groups
        # An actor that this launch has not created yet keeps its place, and what it needs.
        for name in earlier.positions.keys() - {*positions, *earlier.early} if earlier else ():
            assert earlier is not None
            positions[name], needed = earlier.positions[name], needed.union(earlier.versions)
            ranks |= {name: earlier.ranks[name]} if name in earlier.ranks else {}
        mark = Mark(
            step=self._step + 1,
            positions=positions,
            early=self._early,
            unnamed=dict(self._roster.unnamed),
            versions=sorted(needed),
            metrics_bytes=metrics.append({"step": self._step, **row}),
            ranks=ranks,
            stateless=[name for name in self._early if standings[name].stateless],
        )
        write_mark(folder, self._claim.lease, mark, pickle.dumps((states, generators.capture())))
        self._step = mark.step
        versions.remove(folder.versions, stored - needed)
        self._memory_care.after_step(self._step, self._total or 0)
        if self._step == self._total:  # so that it can go on at another number of ranks
            self._roster.save(self._roster.groups)

    def _close(self) -> str:
        """The state that the run is in if its block ends well."""
        self._leave_loop()
        return "stopped" if self._step < (self._total or 0) else "finished"


def _ending(error: BaseException, otherwise: str) -> dict[str, str]:
    if isinstance(error, KeyboardInterrupt):
        return {"state": "stopped", "cause": "interrupted"}
    if isinstance(error, SystemExit):
        return {"state": "stopped", "cause": "exit"} if error.code else {"state": otherwise}
    cause = error.cause if isinstance(error, ActorLost) else cause_of_exception(error)
    text = str(error) if isinstance(error, RaykeepError) else f"{type(error).__name__}: {error}"
    return {"state": "failed", "error": text[-4000:], "cause": cause}


def _state_of(name: str, state: Any) -> Packed:
    try:
        return storable(pack(state.state_dict()))
    except Exception as error:
        raise RaykeepError(f"the state_dict of {name!r} cannot be saved: {error}") from error


@contextmanager
def start(
    run_dir: str | os.PathLike[str],
    *,
    config: Mapping[str, Any] | None = None,
    budget: int | str = DEFAULT_BUDGET,
    keep: int = 2,
    journal_limit: int | str = "256MiB",
    room_timeout: float = 1800.0,
) -> Iterator[Run]:
    """Begin the run in `run_dir`, or go on with the one that is there. Joins Ray or starts it.

    `config` holds the settings that give the run its meaning: a resume with others is refused.
    Each actor saves within `budget` bytes of host memory, keeps its last `keep` checkpoints,
    and takes one at the latest when its journal has grown by `journal_limit`. If an actor finds
    no node for `room_timeout` seconds, the run stops.
    """
    if launch.current is not None:
        raise RaykeepError(f"this process is already running {launch.current.folder.path}")
    if not isinstance(keep, int) or keep < 1:
        raise RaykeepError(f"keep must be a whole number from 1, not {keep!r}")
    if not isinstance(room_timeout, int | float) or not room_timeout >= 0:
        raise RaykeepError(f"room_timeout must be a number of seconds, not {room_timeout!r}")
    limits = parse_budget(budget), keep, parse_size(journal_limit, "journal_limit")
    with claimed(RunFolder(Path(run_dir).expanduser().resolve()), config) as claim:
        state = "stopped"
        try:
            with _launched(claim, *limits, room_timeout) as roster:
                run = Run(claim, roster)
                try:
                    yield run
                finally:
                    state = run._close()
        except BaseException as error:
            with suppress(OSError, Fenced):  # a full disk must not hide the error that it caused
                claim.update(**_ending(error, state))
            raise
        claim.update(state=state)


@contextmanager
def _launched(
    claim: Claim, budget: int, keep: int, journal_limit: int, room_timeout: float
) -> Iterator[Roster]:
    with ExitStack() as stack:
        stack.enter_context(without_rays_death_messages())
        if dashboard := stack.enter_context(cluster.connected()):
            say(f"Ray dashboard: {dashboard}")
        require_shared(claim.folder, claim.lease.scratch("nodes"))
        several_nodes = sum(node["Alive"] for node in ray.nodes()) > 1
        namespace = f"raykeep-{uuid.uuid4().hex}"
        here = launch.Launch(
            claim.folder,
            claim.info.launch,
            namespace,
            budget,
            keep,
            journal_limit,
            several_nodes,
            ray.get_runtime_context().get_node_id(),
        )
        fleet = Fleet(here, room_timeout)
        roster = Roster(here, claim.mark, fleet)
        notices = Notices(claim.folder, here.number, say)
        launch.current, kept.create = here, roster.create
        raised = False
        try:
            yield roster
            roster.drain()
        except (ActorLost, RayActorError) as error:
            loss = error if isinstance(error, ActorLost) else fleet.loss()
            raised = loss is not None
            if loss is None or loss is error:
                raise
            raise loss from error
        finally:
            launch.current = kept.create = None
            fleet.dismiss()
            notices.close(loss_was_raised=raised)
