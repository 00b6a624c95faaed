"""Runs the driver's periodic tasks beside the loop: the gauges, and the watch on the watchdog."""

from raykeep.context import Launch
from raykeep.driver.hooks.base import RunHook
from raykeep.errors import RaykeepError
from raykeep.panel.gauges import EVERY_SECONDS, Gauges
from raykeep.util.log import ignoring
from raykeep.util.periodic import Periodic
from raykeep.watchdog.hang_detector import restart_a_hung_watchdog


class PeriodicCallback(RunHook):
    """Calls `tick` on a thread of its own for as long as the launch lasts."""

    def __init__(self, name: str, seconds: float) -> None:
        self._periodic = Periodic(name, seconds, self._tick)

    def tick(self) -> None:
        raise NotImplementedError

    def on_launch(self) -> None:
        self._periodic.start()

    def on_shutdown(self, *, loss_was_raised: bool) -> None:
        self._periodic.stop()

    def _tick(self) -> None:
        with ignoring(OSError, RaykeepError):  # the run itself reports a folder that fails
            self.tick()


class PrometheusGauges(PeriodicCallback):
    def __init__(self, launch: Launch) -> None:
        super().__init__("publishing the gauges", EVERY_SECONDS)
        self._gauges = Gauges(launch.folder)

    def tick(self) -> None:
        self._gauges.publish()


class WatchdogMonitor(PeriodicCallback):
    def __init__(self, launch: Launch) -> None:
        super().__init__("watching the watchdog", 1.0)
        self._launch = launch

    def tick(self) -> None:
        with ignoring(ValueError):  # the launch is ending, and Ray no longer knows the name
            restart_a_hung_watchdog(self._launch)
