"""Implements `raykeep.start`: one launch, from taking the folder to recording how it ended."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import ray
from ray.exceptions import RayActorError

from raykeep import context
from raykeep._ray import embedded, gcs, runtime, submissions
from raykeep._ray.log_filter import without_rays_death_messages
from raykeep.actor.process.audit import Audit
from raykeep.calls import directory
from raykeep.checkpoint.staging import DEFAULT_BUDGET, parse_budget, parse_size
from raykeep.context import Launch, RunContext
from raykeep.diagnose.errors import cause_of_exception
from raykeep.driver.actors.actor_manager import ActorManager
from raykeep.driver.actors.ray_actors import RayActors
from raykeep.driver.actors.requests import RequestServer
from raykeep.driver.cluster.connection import Cluster, connected
from raykeep.driver.cluster.shared_folder import require_shared
from raykeep.driver.console import say
from raykeep.driver.hooks.background import PrometheusGauges, WatchdogMonitor
from raykeep.driver.hooks.base import RunHook
from raykeep.driver.hooks.deadlock import DeadlockWatch
from raykeep.driver.hooks.drill import DrillControl
from raykeep.driver.hooks.memory_creep import MemoryCreep
from raykeep.driver.hooks.mirroring import Mirroring
from raykeep.driver.hooks.notices import Notices
from raykeep.driver.hooks.plain_actors import PlainActorWatch, dead_loader_worker
from raykeep.driver.hooks.progress import Progress
from raykeep.driver.hooks.slow_ranks import SlowRanks
from raykeep.driver.hooks.steering import MissingMetrics, PreviousModel
from raykeep.driver.hooks.step_times import StepTimes
from raykeep.driver.launch.claim import Claim, claimed
from raykeep.driver.launch.panel_process import PanelProcess
from raykeep.driver.launch.stop_handler import LoopPhase, StopHandler
from raykeep.driver.launch.user_callbacks import UserCallbacks
from raykeep.driver.run import Run
from raykeep.driver.steps.carried_refs import CarriedRefs
from raykeep.driver.steps.divergence import DivergenceGuard
from raykeep.driver.steps.kept_snapshots import KeptSnapshots
from raykeep.errors import ActorLost, RaykeepError, TrainingDiverged
from raykeep.events.callback import Callback
from raykeep.fast_tier import client as fast_tier
from raykeep.fast_tier import disks
from raykeep.fast_tier.client import TierSettings
from raykeep.history.settings import Settings
from raykeep.mirror.address import Address
from raykeep.options import Divergence, Snapshots
from raykeep.redaction import known
from raykeep.redaction.hiding import redact
from raykeep.store.drill import TrialFolder
from raykeep.store.folder import RunFolder
from raykeep.store.lease import Fenced
from raykeep.store.states import Ending, RunState
from raykeep.store.supervision import (
    DEFAULT_GRACE,
    FOLDER_VARIABLE,
    GRACE_VARIABLE,
    RESTARTS_VARIABLE,
)
from raykeep.timeouts import Timeouts
from raykeep.util import disk, log
from raykeep.util.log import ignoring

T = TypeVar("T")


class _Limits(NamedTuple):
    budget: int
    fast_tier: TierSettings
    keep: int
    journal_limit: int
    room_timeout: float
    watch_plain_actors: bool
    snapshots: Snapshots
    divergence: Divergence
    mirror: Mirroring | None


@contextmanager
def start(
    run_dir: str | os.PathLike[str],
    *,
    config: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    budget: int | str = DEFAULT_BUDGET,
    local_dir: str | os.PathLike[str] | None = None,
    keep: int = 2,
    journal_limit: int | str = "256MiB",
    room_timeout: float = 1800.0,
    grace: float | None = None,
    ray_init: Mapping[str, Any] | None = None,
    watch_plain_actors: bool = False,
    allow_change: bool | Sequence[str] = False,
    record_only: Sequence[str] = (),
    snapshots: Snapshots | None = None,
    divergence: Divergence | None = None,
    mirror: str | os.PathLike[str] | None = None,
    adopt_mirror: bool = False,
    callbacks: Iterable[Callback] = (),
) -> Iterator[Run]:
    """Begin the run in `run_dir`, or go on with the one that is there. Joins Ray or starts it.

    `config` holds the settings that give the run its meaning: a resume with others is refused.
    A run that began before a setting existed is taken to have had its value in `defaults`.
    With `allow_change`, or for the keys that it lists, the run goes on with the new ones instead.
    The keys in `record_only` are those that no kept state depends on: a change is only recorded.

    Each actor saves within `budget` bytes of host memory, keeps its last `keep` checkpoints,
    and takes one at the latest when its journal has grown by `journal_limit`. If an actor finds
    no node for `room_timeout` seconds, the run stops. Where a node has no memory to spare, the
    fast tier lies in `local_dir`, which is by default a temporary directory on a local disk.

    SIGTERM, Ctrl-C and `raykeep stop` end the block within `grace` seconds, with `SystemExit`.
    That is 25, or the `--grace` of a supervisor.

    `ray_init` has more arguments for `ray.init`. With `watch_plain_actors`, the death of an actor
    that is not kept ends the launch before its step is committed, and a supervisor restarts it.

    `snapshots` says which to keep, and `divergence` when to stop or roll back. They are uploaded to
    `mirror`, from which an empty `run_dir` goes on if it is that run's own, or with `adopt_mirror`.
    `callbacks` are told of the run's events.
    """
    if (running := context.current_launch()) is not None:
        raise RaykeepError(f"this process is already running {running.folder.path}")
    if not isinstance(keep, int) or keep < 1:
        raise RaykeepError(f"keep must be a whole number from 1, not {keep!r}")
    grace = float(os.environ.get(GRACE_VARIABLE, DEFAULT_GRACE)) if grace is None else grace
    for name, seconds in {"room_timeout": room_timeout, "grace": grace}.items():
        if not isinstance(seconds, int | float) or not seconds >= 0:
            raise RaykeepError(f"{name} must be a number of seconds, not {seconds!r}")
    log.configure(log.level_from_environment())
    folder = RunFolder(disk.local_path(run_dir).resolve())
    address = None if mirror is None else Address.of(mirror, folder.path)
    given = {"ray_init": ray_init, "mirror": address.uri if address else None}
    known.learn(given, os.environ, sys.argv)
    settings = Settings.of(config, defaults, allow_change, record_only)
    listeners = UserCallbacks(callbacks)
    if trial := TrialFolder.of_this_process():  # a drill touches nothing of the script's own
        folder, address, listeners = trial.run, None, UserCallbacks([])
    mirroring = Mirroring(folder, address, parse_budget(budget)) if address else None
    limits = _Limits(
        parse_budget(budget),
        _tier_settings(local_dir),
        keep,
        parse_size(journal_limit, "journal_limit"),
        room_timeout,
        watch_plain_actors,
        _option("snapshots", snapshots, Snapshots),
        _option("divergence", divergence, Divergence),
        mirroring,
    )
    if mirroring is not None:
        mirroring.restore_if_new(settings, adopt=adopt_mirror)
    with (
        StopHandler(grace) as stop_handler,
        claimed(folder, settings) as claim,
        _ending_the_holder(claim),
        listeners.following(claim, stop_handler.seconds_to_close),
    ):
        state = RunState.STOPPED
        try:
            stop_handler.watch(claim)
            with (
                mirroring.during(claim, stop_handler) if mirroring else nullcontext(),
                _connected(claim, stop_handler, trial, ray_init or {}) as connection,
                _launched(claim, stop_handler, connection, trial, limits) as run,
            ):
                try:
                    yield run
                    run._end_block()
                finally:
                    state = run._close()
        except BaseException as error:
            stop_handler.close()
            with ignoring(OSError, Fenced):  # a full disk must not hide the error that it caused
                claim.end(stop_handler.ending() or _ending_of(error, state))
            stop_handler.raise_if_asked()
            raise
        stop_handler.close()
        if state != RunState.FINISHED and (ending := stop_handler.ending()):
            claim.end(ending)
        else:
            claim.update(state=state)
        stop_handler.raise_if_asked()  # what the script would do next is not wanted either


def _tier_settings(local_dir: object) -> TierSettings:
    supervisor = os.environ.get(FOLDER_VARIABLE)
    lock = RunFolder(Path(supervisor)).supervisor_lock if supervisor else None
    return TierSettings(disks.given(local_dir), lock)


@contextmanager
def _ending_the_holder(claim: Claim) -> Iterator[None]:
    """End this node's fast tier with the block, unless a supervisor may start the run again."""
    try:
        yield
    finally:
        has_failed = claim.info.state not in (RunState.FINISHED, RunState.STOPPED)
        if not (has_failed and _will_be_restarted()):
            fast_tier.end(claim.folder)


def _will_be_restarted() -> bool:
    return os.environ.get(RESTARTS_VARIABLE, "0") != "0"


def _option(name: str, given: object, kind: type[T]) -> T:
    if given is None:
        return kind()
    if not isinstance(given, kind):
        raise RaykeepError(f"{name} must be a raykeep.{kind.__name__}(...), not {given!r:.80}")
    return given


@contextmanager
def _connected(
    claim: Claim, stop_handler: StopHandler, trial: TrialFolder | None, ray_init: Mapping[str, Any]
) -> Iterator[Cluster]:
    """Connect to Ray, open the panel, and check that the cluster can serve this run."""
    with ExitStack() as stack:
        stack.enter_context(without_rays_death_messages())
        panel = None
        with ignoring(OSError):
            panel = stack.enter_context(closing(PanelProcess(claim.folder)))
        hook = f"{panel.url}/hook" if panel else None
        connection = stack.enter_context(
            connected(hook, dashboard=trial is None, ray_init=ray_init)
        )
        stack.callback(stop_handler.enter, LoopPhase.CLOSING)
        stop_handler.on_connected(connection)
        gcs.require_actor_table()
        for lack in connection.lacks:
            say(f"warning: {lack}")
        if connection.dashboard:
            _open_panel(connection, connection.dashboard, panel)
        elif ray_init.get("include_dashboard") is False:
            say(f"For the panel, run `raykeep panel {claim.folder.path}`")
        elif connection.is_embedded and trial is None:
            say(
                "Ray runs without its dashboard, which needs `pip install 'ray[default]'`. "
                f"For the panel, run `raykeep panel {claim.folder.path}`"
            )
        require_shared(claim.folder, claim.lease.scratch("nodes"))
        yield connection


def _open_panel(connection: Cluster, dashboard: str, panel: PanelProcess | None) -> None:
    tab = ""
    if panel is not None and connection.is_embedded:
        tab = (
            f" ({reason})" if (reason := runtime.why_no_dashboard_tab()) else ", with a raykeep tab"
        )
    say(f"Ray dashboard: {dashboard}{tab}")
    if panel is not None:
        panel.open(dashboard)
        say(f"raykeep panel: {panel.url}/raykeep/")


@contextmanager
def _launched(
    claim: Claim,
    stop_handler: StopHandler,
    connection: Cluster,
    trial: TrialFolder | None,
    limits: _Limits,
) -> Iterator[Run]:
    """Start the watchdog and the callbacks, and at the end kill every actor."""
    launch = Launch(
        claim.folder,
        claim.info.launch,
        directory.new_namespace(),
        limits.budget,
        limits.keep,
        limits.journal_limit,
        several_nodes=sum(node["Alive"] for node in ray.nodes()) > 1,
        driver_node=ray.get_runtime_context().get_node_id(),
        observer=partial(Audit, trial) if trial else None,
        timeouts=Timeouts.from_environment(),
        log_level=log.level_from_environment(),
        spared=claim.resume.spared(claim.folder) if claim.resume else frozenset(),
        settings=claim.settings,
        changes=tuple(claim.all_changes()),
        will_be_restarted=_will_be_restarted(),
        secrets=known.current(),
        fast_tier=limits.fast_tier,
    )
    ray_actors = RayActors(launch, limits.room_timeout)
    actors = ActorManager(launch, claim.mark, ray_actors)
    callbacks: list[RunHook] = [
        MemoryCreep(launch, actors),
        StepTimes(launch),
        Progress(),
        Notices(launch.folder, launch.number, say),
        WatchdogMonitor(launch),
        DeadlockWatch(launch, embedded.process_ids().values(), stop_handler.fail),
        SlowRanks(launch, actors),
        PrometheusGauges(launch),
        PreviousModel(claim),
        MissingMetrics(claim, limits.snapshots, limits.divergence),
    ]
    if limits.mirror is not None:
        callbacks.append(limits.mirror)
    if trial is not None:
        callbacks.append(DrillControl(trial, actors, connection.vitals.get("raylet")))
    if limits.watch_plain_actors:
        callbacks.append(PlainActorWatch(launch, actors.roster, stop_handler.fail))
    carried = CarriedRefs(launch)
    loss, requests = None, RequestServer(ray_actors.watchdog, actors.roster.handle)
    try:
        context.set_current(RunContext(launch, actors.roster.handle))
        for callback in callbacks:
            callback.on_launch()
        try:
            with submissions.watched(carried.on_submit, carried.on_fetch):
                kept = KeptSnapshots(claim, limits.snapshots, limits.keep)
                guard = DivergenceGuard(claim, limits.divergence)
                if launch.changes:
                    claim.chance.start()
                yield Run(claim, actors, stop_handler, callbacks, carried, kept, guard)
        except Exception as error:
            for callback in callbacks:
                callback.before_commit()
            if limits.watch_plain_actors and (death := dead_loader_worker(error)):
                stop_handler.fail(death)
            raise
        actors.drain()
    except (ActorLost, RayActorError) as error:
        loss = error if isinstance(error, ActorLost) else ray_actors.find_lost()
        if loss is None or loss is error:
            raise
        raise loss from error
    finally:
        claim.chance.stop()
        context.set_current(None)
        requests.close()
        stop_handler.enter(LoopPhase.CLOSING)
        with ExitStack() as stack:
            for callback in reversed(callbacks):
                stack.callback(callback.on_shutdown, loss_was_raised=loss is not None)
            ray_actors.shutdown(hurry=stop_handler.ending() is not None)


def _ending_of(error: BaseException, otherwise: RunState) -> Ending:
    if isinstance(error, KeyboardInterrupt):
        return Ending(RunState.STOPPED, "interrupted", ["KeyboardInterrupt"])
    if isinstance(error, SystemExit):
        return Ending(RunState.STOPPED, "exit") if error.code else Ending(otherwise)
    if isinstance(error, TrainingDiverged):
        return Ending(RunState.FAILED, "diverged", error=str(error))
    cause = error.cause if isinstance(error, ActorLost) else cause_of_exception(error)
    text = str(error) if isinstance(error, RaykeepError) else f"{type(error).__name__}: {error}"
    return Ending(RunState.FAILED, cause, error=redact(text)[-4000:])
