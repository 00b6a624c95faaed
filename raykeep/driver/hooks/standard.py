"""Lists the hooks that follow a launch, in the order in which they are called."""

from functools import partial

from raykeep._ray import embedded
from raykeep.driver.console import say
from raykeep.driver.hooks.base import PeriodicHook, RunHook
from raykeep.driver.hooks.memory_creep import MemoryCreep
from raykeep.driver.hooks.notices import Notices
from raykeep.driver.hooks.plain_actors import PlainActorWatch
from raykeep.driver.hooks.progress import Progress
from raykeep.driver.hooks.slow_ranks import SlowRanks
from raykeep.driver.hooks.stalls import StallWatch
from raykeep.driver.hooks.steering import MissingMetrics, PreviousModel
from raykeep.driver.hooks.step_times import StepTimes
from raykeep.driver.launch.parts import LaunchParts
from raykeep.panel.gauges import EVERY_SECONDS, Gauges
from raykeep.watchdog.hang_detector import restart_a_hung_watchdog


def standard_hooks(parts: LaunchParts) -> list[RunHook]:
    plan, claim, stop_handler, _, launch, actors = parts
    hooks: list[RunHook] = [
        MemoryCreep(launch, actors),
        StepTimes(launch),
        Progress(),
        Notices(launch.folder, launch.number, say),
        PeriodicHook("watching the watchdog", 1.0, partial(restart_a_hung_watchdog, launch)),
        StallWatch(
            launch,
            embedded.process_ids().values(),
            lambda: actors.roster.servers,
            stop_handler.fail,
        ),
        SlowRanks(launch, actors),
        PeriodicHook("publishing the gauges", EVERY_SECONDS, Gauges(launch.folder).publish),
        PreviousModel(claim),
        MissingMetrics(claim, plan.snapshots, plan.divergence),
    ]
    if plan.watch_plain_actors:
        hooks.append(PlainActorWatch(launch, actors.roster, stop_handler.fail))
    return hooks
