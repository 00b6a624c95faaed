"""Ends a hang that shows only in the job as a whole: restarts the stuck actor, or ends the launch.

A driver that holds the GIL cannot see that itself, so its supervisor watches the pulse from here.
"""

import math
import threading
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace

import ray

from raykeep.context import Launch
from raykeep.driver.hooks.base import Loop, PeriodicHook
from raykeep.driver.hooks.driver_activity import DriverActivity
from raykeep.driver.hooks.stall_reports import Snapshot, Snapshots, report_of
from raykeep.errors import RaykeepError
from raykeep.rules.hangs import Hang
from raykeep.rules.stalls import Job, Pace, Stall, find_stalls, is_working
from raykeep.rules.stillness import time_allowed
from raykeep.store.folder import DRIVER, WATCHDOG
from raykeep.store.incidents import Incident, incident_paths, read_incidents
from raykeep.store.mark import finished_steps
from raykeep.store.nodes import A_FIRST_CALL, SOME_CALL, WaitsFor
from raykeep.store.pulse import PulseWriter
from raykeep.store.states import Ending, RunState
from raykeep.store.timings import read_step_times
from raykeep.store.warnings import read_warnings
from raykeep.util.log import ignoring

_TICK = 1.0
_LOOKS = 12  # at the run folder, in the shortest time that makes a hang
_KIND = "deadlock"
_GOES_ON = "The same command goes on"
_LAST_TRY = 2  # the verdicts at one step after which another stops the run


class StallWatch(PeriodicHook):
    def __init__(
        self,
        launch: Launch,
        rays_pids: Collection[int],
        servers: Callable[[], Collection[str]],
        fail: Callable[[Ending], None],
    ) -> None:
        super().__init__("watching for a stall", _TICK, self.tick)
        self._launch = launch
        self._servers = servers
        self._fail = fail
        self._driver, self._patches = DriverActivity(rays_pids, launch.timeouts.stuck), ExitStack()
        self._period = math.ceil(launch.timeouts.stuck / _LOOKS)
        self._snapshots = Snapshots(launch, self._period)
        self._lock = threading.Lock()
        self._pulse: PulseWriter | None = None  # while the loop runs
        self._in_loop = False
        self._step: int | None = None
        self._pace = Pace((), 0.0)
        self._hung_before: set[str] = set()
        self._began = time.monotonic()  # the step, later by the time that it has lost to hangs
        self._tries = self._ticks = 0
        self._retried: dict[tuple[str, str], float] = {}  # the seconds of each call's last stall

    def on_launch(self) -> None:
        with ignoring(OSError, RaykeepError):  # a damaged record is no reason not to train
            self._recall(finished_steps(self._launch.folder))
        self._patches.enter_context(self._driver.watching_its_calls())
        super().on_launch()

    def on_shutdown(self, *, loss_was_raised: bool) -> None:
        super().on_shutdown(loss_was_raised=loss_was_raised)
        self._patches.close()

    def _recall(self, step: int) -> None:
        """Learn from earlier launches how long a step takes, and how often this one has hung."""
        folder = self._launch.folder
        deaths = read_incidents(incident_paths(folder))
        times = read_step_times(folder).values() if step else ()
        steps = (_without(deaths, *each) for each in times)
        self._pace = Pace(steps, self._launch.timeouts.working / 4)
        here = [each for each in deaths if (each.cause, each.step) == ("hang", step)]
        self._hung_before = {each.doing for each in here}
        # A bare script leaves only a warning, and one that held the GIL only an incident.
        self._tries = any(each.actor != DRIVER for each in here) + max(
            sum((each.kind, each.step) == (_KIND, step) for each in read_warnings(folder)),
            sum(each.actor == DRIVER for each in here),
        )

    def on_loop_start(self, loop: Loop) -> None:
        self._driver.thread, self._in_loop = threading.current_thread(), True
        self._driver.advance()
        path = self._launch.watch.driver_pulse
        with ignoring(OSError):  # the run itself reports a folder that fails
            path.parent.mkdir(parents=True, exist_ok=True)
            self._pulse = PulseWriter(path)
            self._beat()

    def between_steps(self, finished: int) -> None:
        now, was_unknown = time.monotonic(), not self._pace.recent
        if self._step is not None and finished > self._step:
            self._pace.add_step(now - self._began)
            self._tries, self._hung_before = 0, set()
            self._retried = {
                key: each for key, each in self._retried.items() if key[1] != SOME_CALL
            }
        if was_unknown:  # from then on, each tick does
            with ignoring(OSError):
                self._beat()
        self._step, self._began = finished, now
        self._driver.advance()

    def on_loop_end(self) -> None:
        self._in_loop = False
        self._driver.advance()
        with self._lock, ignoring(OSError):
            if (pulse := self._pulse) is not None:
                self._pulse = None
                pulse.close()
                self._launch.watch.driver_pulse.unlink()

    def _beat(self) -> None:
        with self._lock:
            if self._pulse is not None:
                timeouts, longest = self._launch.timeouts, self._pace.longest_step
                least = timeouts.working if longest is None else timeouts.stalled
                self._pulse.beat(time_allowed(least, longest or 0.0, self._tries))

    def tick(self) -> None:
        self._beat()
        self._driver.sample(_TICK)
        self._ticks += 1
        if self._ticks % self._period:
            return
        seen = self._snapshots.take(self._servers())
        if seen.is_waiting_for_a_node:
            self._driver.advance()
        job = self._job(seen)
        self._pace.add_reading(job.quiet_seconds if self._in_loop else 0.0)
        if not find_stalls(job, self._launch.timeouts):
            return
        # Only now, as it asks Ray.
        job = replace(job, working=[*job.working, *seen.what_may_work_unseen()])
        for stall in find_stalls(job, self._launch.timeouts):
            if stall.actor is None or stall.key in self._retried or self._tries >= _LAST_TRY:
                self._end_the_launch(stall, seen)
                return
            self._restart(stall, seen.sample_of(stall.actor).worker_id)

    def _job(self, seen: Snapshot) -> Job:
        driver = self._driver
        quiet = min(driver.quiet.seconds, seen.quiet_seconds)
        idle = {DRIVER: driver.work.idle.seconds, **seen.idle_seconds}
        return Job(
            seen.roles,
            quiet,
            [name for name, seconds in idle.items() if is_working(seconds, quiet)],
            self._pace.usual if self._in_loop else None,
            max([time.monotonic() - self._began, *self._pace.recent.copy()]),
            is_driver_waiting=self._in_loop or driver.waits_in_ray(),
            is_recovering=seen.is_recovering,
            driver_timeout=driver.timeout(),
            tries=self._tries,
            hung_before=self._hung_before,
            retried=self._retried,
        )

    def _restart(self, stall: Stall, worker_id: str) -> None:
        assert stall.actor is not None
        assert stall.wait is not None
        hang = Hang(stall.actor, stall.wait.call, True, stall.evidence, stall.seconds)
        with ignoring(ValueError):  # the launch is ending, and Ray no longer knows the name
            watchdog = ray.get_actor(WATCHDOG, self._launch.namespace)
            watchdog.end_a_hang.remote(hang, worker_id, stall.wait.stacks)
        self._retried[stall.key] = stall.seconds
        if stall.wait.waits_for == WaitsFor.GIL:
            # It is taken for the same call in this step, or if the next process hangs at once.
            self._retried |= {(stall.actor, c): stall.seconds for c in (SOME_CALL, A_FIRST_CALL)}
        self._pace.on_hang()
        self._began = min(self._began + stall.seconds, time.monotonic())
        self._driver.advance()

    def _end_the_launch(self, stall: Stall, seen: Snapshot) -> None:
        evidence, stacks = report_of(stall, seen, self._driver.stacks())
        if stall.key in self._retried:
            evidence.append(f"the same call hung again after a restart of {stall.actor}")
        text = f"the job has hung: {'; '.join(evidence)}. Its stacks are recorded"
        with ignoring(OSError):
            self._launch.warn(stall.actor or DRIVER, _KIND, text, stacks=stacks)
        self._driver.advance()
        if self._tries < _LAST_TRY:
            self._fail(Ending(RunState.FAILED, "hang", evidence, DRIVER, f"{text}. {_GOES_ON}"))
        else:
            error = f"{text}. It has hung at this step before, so mend that first. {_GOES_ON}"
            self._fail(Ending(RunState.FAILED, "hang", evidence, None, error))


def _without(deaths: list[Incident], began: float, ended: float) -> float:
    """Return a step's seconds, less those that deaths and hangs have cost it."""
    lost = sum(each.seconds_lost for each in deaths if began <= each.time <= ended)
    return max(ended - began - lost, 0.0)
