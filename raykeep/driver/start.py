"""Implements `raykeep.start`: one launch, from taking the folder to recording how it ended."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError

from raykeep import context, timeouts
from raykeep._ray import submissions
from raykeep.calls import directory
from raykeep.checkpoint.staging import DEFAULT_BUDGET, parse_budget, parse_size
from raykeep.context import Launch, RunContext
from raykeep.driver.actors.actor_manager import ActorManager
from raykeep.driver.actors.ray_actors import RayActors
from raykeep.driver.actors.requests import RequestServer
from raykeep.driver.hooks.base import RunHook
from raykeep.driver.hooks.mirroring import Mirroring
from raykeep.driver.hooks.standard import standard_hooks
from raykeep.driver.launch.claim import Claim, claimed
from raykeep.driver.launch.connecting import on_a_cluster
from raykeep.driver.launch.ending import EndRecorder
from raykeep.driver.launch.parts import LaunchParts
from raykeep.driver.launch.plan import LaunchPlan
from raykeep.driver.launch.stop_handler import LoopPhase, StopHandler
from raykeep.driver.launch.user_callbacks import UserCallbacks
from raykeep.driver.run import Run
from raykeep.driver.steps.carried_refs import CarriedRefs
from raykeep.errors import ActorLost, RaykeepError
from raykeep.events.callback import Callback
from raykeep.fast_tier import client as fast_tier
from raykeep.fast_tier import disks
from raykeep.history.settings import Settings
from raykeep.mirror.address import Address
from raykeep.options import Divergence, Snapshots
from raykeep.redaction import known
from raykeep.store.folder import RunFolder
from raykeep.store.states import RunState
from raykeep.store.supervision import (
    DEFAULT_GRACE,
    FOLDER_VARIABLE,
    GRACE_VARIABLE,
    RESTARTS_VARIABLE,
)
from raykeep.util import disk, log, plugin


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
    log.configure(log.level_from_environment())
    folder = RunFolder(disk.local_path(run_dir).resolve())
    address = None if mirror is None else Address.of(mirror, folder.path)
    given = {"ray_init": ray_init, "mirror": address.uri if address else None}
    known.learn(given, os.environ, sys.argv)
    plan = LaunchPlan(
        folder=folder,
        settings=Settings.of(config, defaults, allow_change, record_only),
        budget=parse_budget(budget),
        local_dir=disks.given(local_dir),
        keep=keep,
        journal_limit=parse_size(journal_limit, "journal_limit"),
        room_timeout=room_timeout,
        grace=float(os.environ.get(GRACE_VARIABLE, DEFAULT_GRACE)) if grace is None else grace,
        ray_init=ray_init or {},
        watch_plain_actors=watch_plain_actors,
        snapshots=Snapshots() if snapshots is None else snapshots,
        divergence=Divergence() if divergence is None else divergence,
        mirror=address,
        adopt_mirror=adopt_mirror,
        callbacks=UserCallbacks(callbacks),
    )
    yield from _launch(plugin.amended("in_driver:launch_plan", plan))


def _launch(plan: LaunchPlan) -> Iterator[Run]:
    """Take the folder, connect to Ray, start the watchdog, and yield to the user's block."""
    mirroring = Mirroring(plan.folder, plan.mirror, plan.budget) if plan.mirror else None
    if mirroring:
        mirroring.restore_if_new(plan.settings, adopt=plan.adopt_mirror)
    with (
        StopHandler(plan.grace) as stop_handler,
        claimed(plan.folder, plan.settings) as claim,
        _ending_the_fast_tier(claim),
        plan.callbacks.following(claim, stop_handler.seconds_to_close),
        EndRecorder(claim, stop_handler) as end,
    ):
        stop_handler.watch(claim)
        with (
            mirroring.during(claim, stop_handler) if mirroring else nullcontext(),
            on_a_cluster(claim, stop_handler, plan.ray_init) as cluster,
        ):
            launch = _for_every_process(plan, claim)
            ray_actors = RayActors(launch, plan.room_timeout)
            actors = ActorManager(launch, claim.mark, ray_actors)
            parts = LaunchParts(plan, claim, stop_handler, cluster, launch, actors)
            hooks = standard_hooks(parts) + ([mirroring] if mirroring else [])
            hooks = plugin.amended("in_driver:run_hooks", hooks, parts)
            with _with_actors(parts, ray_actors, hooks), _running(parts, hooks) as run:
                try:
                    yield run
                    run._end_block()
                finally:
                    end.state = run._close()


def _for_every_process(plan: LaunchPlan, claim: Claim) -> Launch:
    supervisor = os.environ.get(FOLDER_VARIABLE)
    supervisors_lock = RunFolder(Path(supervisor)).supervisor_lock if supervisor else None
    return Launch(
        claim.folder,
        claim.info.launch,
        directory.new_namespace(),
        plan.budget,
        plan.keep,
        plan.journal_limit,
        several_nodes=sum(node["Alive"] for node in ray.nodes()) > 1,
        driver_node=ray.get_runtime_context().get_node_id(),
        observer=plan.observer,
        timeouts=timeouts.current,
        log_level=log.level_from_environment(),
        spared=claim.resume.spared(claim.folder) if claim.resume else frozenset(),
        settings=claim.settings,
        changes=tuple(claim.all_changes()),
        will_be_restarted=_will_be_restarted(),
        secrets=known.current(),
        fast_tier=fast_tier.TierSettings(plan.local_dir, supervisors_lock),
    )


@contextmanager
def _with_actors(parts: LaunchParts, ray_actors: RayActors, hooks: list[RunHook]) -> Iterator[None]:
    """Let the block create kept actors, and kill them at its end. A loss is raised by its cause."""
    handle = parts.actors.roster.handle
    loss, requests = None, RequestServer(ray_actors.watchdog, handle)
    try:
        context.set_current(RunContext(parts.launch, handle))
        for hook in hooks:
            hook.on_launch()
        yield
        parts.actors.drain()
    except (ActorLost, RayActorError) as error:
        loss = error if isinstance(error, ActorLost) else ray_actors.find_lost()
        if loss is None or loss is error:
            raise
        raise loss from error
    finally:
        parts.claim.chance.stop()
        context.set_current(None)
        requests.close()
        parts.stop_handler.enter(LoopPhase.CLOSING)
        with ExitStack() as stack:
            for hook in reversed(hooks):
                stack.callback(hook.on_shutdown, loss_was_raised=loss is not None)
            ray_actors.shutdown(hurry=parts.stop_handler.ending() is not None)


@contextmanager
def _running(parts: LaunchParts, hooks: list[RunHook]) -> Iterator[Run]:
    """Yield the `Run`, and watch the calls that the block submits."""
    carried = CarriedRefs(parts.launch)
    try:
        with submissions.watched(carried.on_submit, carried.on_fetch):
            if parts.launch.changes:
                parts.claim.chance.start()
            yield Run(parts, hooks, carried)
    except Exception as error:
        for hook in hooks:
            hook.on_block_error(error)
        raise


@contextmanager
def _ending_the_fast_tier(claim: Claim) -> Iterator[None]:
    """End this node's fast tier with the block, unless a supervisor may start the run again."""
    try:
        yield
    finally:
        has_failed = claim.info.state not in (RunState.FINISHED, RunState.STOPPED)
        if not (has_failed and _will_be_restarted()):
            fast_tier.end(claim.folder)


def _will_be_restarted() -> bool:
    return os.environ.get(RESTARTS_VARIABLE, "0") != "0"
