"""`raykeep.start`: one launch, from taking the folder to saying how it ended."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError

from raykeep import context
from raykeep._ray import gcs, private
from raykeep.actor import kept
from raykeep.checkpoint.staging import DEFAULT_BUDGET, parse_budget, parse_size
from raykeep.diagnose.errors import cause_of_exception
from raykeep.driver import cluster
from raykeep.driver.actor_manager import ActorManager
from raykeep.driver.callbacks.drill import Drilled
from raykeep.driver.callbacks.notices import Notices, without_rays_death_messages
from raykeep.driver.callbacks.progress import say
from raykeep.driver.callbacks.watchdog_monitor import mind_the_watchdog
from raykeep.driver.claim import Claim, claimed
from raykeep.driver.panel_process import PanelProcess
from raykeep.driver.ray_actors import RayActors
from raykeep.driver.run import Run
from raykeep.driver.shared_folder import require_shared
from raykeep.driver.stop_handler import LoopPhase, StopHandler
from raykeep.errors import ActorLost, RaykeepError
from raykeep.panel.gauges import EVERY_SECONDS, Gauges
from raykeep.periodic import every
from raykeep.store.drill import TrialFolder
from raykeep.store.folder import RunFolder
from raykeep.store.lease import Fenced
from raykeep.store.supervision import DEFAULT_GRACE, GRACE_VARIABLE
from raykeep.timeouts import Timeouts


@contextmanager
def start(
    run_dir: str | os.PathLike[str],
    *,
    config: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    budget: int | str = DEFAULT_BUDGET,
    keep: int = 2,
    journal_limit: int | str = "256MiB",
    room_timeout: float = 1800.0,
    grace: float | None = None,
) -> Iterator[Run]:
    """Begin the run in `run_dir`, or go on with the one that is there. Joins Ray or starts it.

    `config` holds the settings that give the run its meaning: a resume with others is refused.
    A run that began before a setting existed is taken to have had its value in `defaults`.

    Each actor saves within `budget` bytes of host memory, keeps its last `keep` checkpoints,
    and takes one at the latest when its journal has grown by `journal_limit`. If an actor finds
    no node for `room_timeout` seconds, the run stops.

    SIGTERM, Ctrl-C and `raykeep stop` end the block within `grace` seconds, with `SystemExit`.
    That is 25, or the `--grace` of a supervisor.
    """
    if context.current is not None:
        raise RaykeepError(f"this process is already running {context.current.folder.path}")
    if not isinstance(keep, int) or keep < 1:
        raise RaykeepError(f"keep must be a whole number from 1, not {keep!r}")
    grace = float(os.environ.get(GRACE_VARIABLE, DEFAULT_GRACE)) if grace is None else grace
    for name, seconds in {"room_timeout": room_timeout, "grace": grace}.items():
        if not isinstance(seconds, int | float) or not seconds >= 0:
            raise RaykeepError(f"{name} must be a number of seconds, not {seconds!r}")
    limits = parse_budget(budget), keep, parse_size(journal_limit, "journal_limit")
    trial = TrialFolder.of_this_process()  # a drill never touches the script's own folder
    folder = trial.run if trial else RunFolder(Path(run_dir).expanduser().resolve())
    with StopHandler(grace) as stopping, claimed(folder, config, defaults) as claim:
        state = "stopped"
        try:
            stopping.attend(claim)
            with _launched(claim, stopping, trial, *limits, room_timeout) as (actors, drilled):
                run = Run(claim, actors, stopping, drilled)
                try:
                    yield run
                    if drilled is not None:
                        drilled.finish(run._kept)
                finally:
                    state = run._close()
        except BaseException as error:
            stopping.close()
            with suppress(OSError, Fenced):  # a full disk must not hide the error that it caused
                claim.update(**stopping.ending() or _ending(error, state))
            stopping.raise_if_asked()
            raise
        stopping.close()
        claim.update(**(state != "finished" and stopping.ending()) or {"state": state})
        stopping.raise_if_asked()  # what the script would do next is not wanted either


@contextmanager
def _launched(
    claim: Claim,
    stopping: StopHandler,
    trial: TrialFolder | None,
    budget: int,
    keep: int,
    journal_limit: int,
    room_timeout: float,
) -> Iterator[tuple[ActorManager, Drilled | None]]:
    with ExitStack() as stack:
        stack.enter_context(without_rays_death_messages())
        panel = _panel(stack, claim.folder)
        hook = f"{panel.url}/hook" if panel else None
        connection = stack.enter_context(cluster.connected(hook, dashboard=trial is None))
        stack.callback(stopping.enter, LoopPhase.CLOSING)
        stopping.connected(connection)
        gcs.require_actor_table()
        for lack in connection.lacks:
            say(f"warning: {lack}")
        if connection.dashboard:
            _show(connection, connection.dashboard, panel)
        elif connection.is_embedded and trial is None:
            say(
                "Ray runs without its dashboard, which needs `pip install 'ray[default]'`. "
                f"For the panel, run `raykeep panel {claim.folder.path}`"
            )
        stack.enter_context(every(EVERY_SECONDS, Gauges(claim.folder).publish, "gauges"))
        require_shared(claim.folder, claim.lease.scratch("nodes"))
        several_nodes = sum(node["Alive"] for node in ray.nodes()) > 1
        namespace = f"raykeep-{uuid.uuid4().hex}"
        here = context.Launch(
            claim.folder,
            claim.info.launch,
            namespace,
            budget,
            keep,
            journal_limit,
            several_nodes,
            ray.get_runtime_context().get_node_id(),
            audit=trial if trial and not trial.permission.exists() else None,
            timeouts=Timeouts.from_environment(),
        )
        ray_actors = RayActors(here, room_timeout)
        stack.enter_context(every(1.0, partial(mind_the_watchdog, here), "minder"))
        actors = ActorManager(here, claim.mark, ray_actors)
        notices = Notices(claim.folder, here.number, say)
        raised = False
        try:
            context.current, kept.create = here, actors.create
            yield actors, Drilled(trial, actors, connection.vitals.get("raylet")) if trial else None
            actors.drain()
        except (ActorLost, RayActorError) as error:
            loss = error if isinstance(error, ActorLost) else ray_actors.loss()
            raised = loss is not None
            if loss is None or loss is error:
                raise
            raise loss from error
        finally:
            context.current = kept.create = None
            stopping.enter(LoopPhase.CLOSING)
            ray_actors.dismiss(hurry=stopping.ending() is not None)
            notices.close(loss_was_raised=raised)


def _panel(stack: ExitStack, folder: RunFolder) -> PanelProcess | None:
    with suppress(OSError):
        return stack.enter_context(closing(PanelProcess(folder)))
    return None


def _show(connection: cluster.Cluster, dashboard: str, panel: PanelProcess | None) -> None:
    tab, hook = "", private.DASHBOARD_HOOK
    if panel is not None and connection.is_embedded:
        tab = ", with a raykeep tab" if hook.find() else f" ({hook.lack()})"
    say(f"Ray dashboard: {dashboard}{tab}")
    if panel is not None:
        panel.open(dashboard)
        say(f"raykeep panel: {panel.url}/raykeep/")


def _ending(error: BaseException, otherwise: str) -> dict[str, Any]:
    if isinstance(error, KeyboardInterrupt):
        return {"state": "stopped", "cause": "interrupted", "evidence": ["KeyboardInterrupt"]}
    if isinstance(error, SystemExit):
        return {"state": "stopped", "cause": "exit"} if error.code else {"state": otherwise}
    cause = error.cause if isinstance(error, ActorLost) else cause_of_exception(error)
    text = str(error) if isinstance(error, RaykeepError) else f"{type(error).__name__}: {error}"
    return {"state": "failed", "error": text[-4000:], "cause": cause}
