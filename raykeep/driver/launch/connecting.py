"""Connects a launch to Ray, and says where its dashboard and its panel are."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from raykeep._ray import gcs, runtime
from raykeep._ray.log_filter import without_rays_death_messages
from raykeep.driver.cluster.connection import Cluster, connected
from raykeep.driver.cluster.shared_folder import require_shared
from raykeep.driver.console import say
from raykeep.driver.launch.claim import Claim
from raykeep.driver.launch.panel_process import PanelProcess
from raykeep.driver.launch.stop_handler import LoopPhase, StopHandler
from raykeep.util.log import ignoring


@contextmanager
def on_a_cluster(
    claim: Claim, stop_handler: StopHandler, ray_init: Mapping[str, Any]
) -> Iterator[Cluster]:
    """Connect to Ray, open the panel, and check that the cluster can serve this run."""
    with ExitStack() as stack:
        stack.enter_context(without_rays_death_messages())
        panel = None
        with ignoring(OSError):
            panel = stack.enter_context(closing(PanelProcess(claim.folder)))
        hook = f"{panel.url}/hook" if panel else None
        cluster = stack.enter_context(connected(hook, ray_init=ray_init))
        stack.callback(stop_handler.enter, LoopPhase.CLOSING)
        stop_handler.on_connected(cluster)
        gcs.require_actor_table()
        for lack in cluster.lacks:
            say(f"warning: {lack}")
        advice = f"For the panel, run `raykeep panel {claim.folder.path}`"
        if cluster.dashboard:
            _open_panel(cluster, cluster.dashboard, panel)
        elif ray_init.get("include_dashboard") is False:
            say(advice)
        elif cluster.is_embedded:
            cure = "pip install 'ray[default]'"
            say(f"Ray runs without its dashboard, which needs `{cure}`. {advice}")
        require_shared(claim.folder, claim.lease.scratch("nodes"))
        yield cluster


def _open_panel(cluster: Cluster, dashboard: str, panel: PanelProcess | None) -> None:
    tab = ""
    if panel is not None and cluster.is_embedded:
        reason = runtime.why_no_dashboard_tab()
        tab = f" ({reason})" if reason else ", with a raykeep tab"
    say(f"Ray dashboard: {dashboard}{tab}")
    if panel is not None:
        panel.open(dashboard)
        say(f"raykeep panel: {panel.url}/raykeep/")
