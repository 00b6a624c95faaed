"""The watchdog restarts an actor that has been stopped. This does the same for the watchdog."""

import time
from contextlib import suppress

import ray

from raykeep.context import Launch
from raykeep.errors import RaykeepError
from raykeep.store import documents
from raykeep.store.actor_records import ActorRecord, actor_record_path, write_actor_record
from raykeep.store.folder import WATCHDOG
from raykeep.store.nodes import NodeReport, report_path
from raykeep.watchdog.hangs import find_hang


def mind_the_watchdog(launch: Launch) -> None:
    folder, number = launch.folder, launch.number
    with suppress(OSError, RaykeepError, ValueError):
        report = documents.read(NodeReport, report_path(folder, number, launch.driver_node))
        seen = report.actors.get(WATCHDOG) if report else None
        if (
            seen is None
            or (hang := find_hang({WATCHDOG: seen}, None, 0.0, 0, launch.timeouts)) is None
        ):
            return
        watched = documents.read(ActorRecord, actor_record_path(folder, number, WATCHDOG))
        if watched is not None and watched.worker_id == seen.worker_id and not watched.hang:
            watched.hang, watched.stacks = hang.evidence, seen.stacks
            watched.hung_at = time.time() - hang.seconds
            write_actor_record(folder, number, watched)
            ray.kill(ray.get_actor(WATCHDOG, launch.namespace), no_restart=False)
