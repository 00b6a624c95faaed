"""Ends a launch whose loop has deadlocked, with the driver's stacks on record.

A driver that holds the GIL cannot see that itself, so its supervisor watches the pulse from here.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection

import psutil

from raykeep.context import Launch
from raykeep.driver.hooks.base import Loop, PeriodicHook
from raykeep.probe import processes
from raykeep.probe.activity import read_activity
from raykeep.probe.stacks import LONGEST
from raykeep.rules.stillness import Activity, Stillness, time_allowed
from raykeep.store.folder import DRIVER
from raykeep.store.incidents import incident_paths, read_incidents
from raykeep.store.pulse import PulseWriter
from raykeep.store.states import ActorState, Ending, RunState
from raykeep.store.status import read_current_status
from raykeep.store.timings import read_step_times
from raykeep.store.warnings import read_warnings
from raykeep.util.daemons import is_ours
from raykeep.util.log import ignoring

_TICK = 1.0
_LEAST_TICKS = 3  # of one step, before anything is read
_KIND = "deadlock"
_NOT_THE_USERS = "raykeep", "ray_", "Dummy-"  # threads, which wake whatever the loop does


class DeadlockWatch(PeriodicHook):
    def __init__(
        self, launch: Launch, rays_pids: Collection[int], fail: Callable[[Ending], None]
    ) -> None:
        super().__init__("watching the loop", _TICK, self.tick)
        self._launch = launch
        self._rays_pids = rays_pids
        self._fail = fail
        self._path = launch.watch.driver_pulse
        self._lock = threading.Lock()
        self._pulse: PulseWriter | None = None  # while the loop runs
        self._thread = threading.current_thread()
        self._step, self._began, self._ticks, self._tries = -1, 0.0, 0, 0
        self._longest: float | None = None  # of the steps so far
        self._limit: float | None = None
        self._stillness = Stillness()

    def on_loop_start(self, loop: Loop) -> None:
        folder = self._launch.folder
        if loop.first:
            times = read_step_times(folder).values()
            self._longest = max((ended - began for began, ended in times), default=None)
            # A bare script leaves only a warning, and one that held the GIL only an incident.
            warnings, deaths = read_warnings(folder), read_incidents(incident_paths(folder))
            self._tries = max(
                sum((each.kind, each.step) == (_KIND, loop.first) for each in warnings),
                sum((i.actor, i.cause, i.step) == (DRIVER, "hang", loop.first) for i in deaths),
            )
        self._thread = threading.current_thread()
        with ignoring(OSError):  # the run itself reports a folder that fails
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._pulse = PulseWriter(self._path)

    def between_steps(self, finished: int) -> None:
        now = time.monotonic()
        if self._began and finished > self._step:
            self._longest, self._tries = max(self._longest or 0.0, now - self._began), 0
        if self._limit is None:  # from then on, each tick does
            with ignoring(OSError):
                self._beat()
        self._step, self._began, self._ticks = finished, now, 0

    def on_loop_end(self) -> None:
        with self._lock, ignoring(OSError):
            if (pulse := self._pulse) is not None:
                self._pulse = None
                pulse.close()
                self._path.unlink()

    def _beat(self) -> None:
        with self._lock:
            self._limit = None
            if self._pulse is not None and self._longest is not None:
                least = self._launch.timeouts.stalled
                self._limit = time_allowed(least, self._longest, self._tries)
                self._pulse.beat(self._limit)

    def tick(self) -> None:
        self._beat()
        if (limit := self._limit) is None:
            return
        self._ticks += 1
        now = self._read_activity() if self._ticks >= _LEAST_TICKS else None
        # The actors are looked at only while the loop is still, as that reads the run folder.
        if self._stillness.add(now, _TICK) and not self._actors_are_idle():
            self._stillness.add(None, _TICK)
        if self._stillness.seconds >= limit:
            self._stillness = Stillness()
            self._end_the_launch(limit)

    def _read_activity(self) -> Activity | None:
        pid, own = os.getpid(), self._thread.native_id or 0
        if processes.waits_for_io(pid, own) or "nanosleep" in processes.wait_channel(pid, own):
            return None  # a sleep ends by itself
        threads = {t.native_id or 0: t.name for t in threading.enumerate() if t.native_id != own}
        ours = {thread for thread, name in threads.items() if name.startswith(_NOT_THE_USERS)}
        children = self._users_children(psutil.Process())
        now = read_activity(self._step, [pid, *children], own, [*threads.keys() - ours])
        # raykeep's own threads compute, and read the run folder, whatever the loop does.
        return now._replace(
            cpu_seconds=now.cpu_seconds - sum(processes.cpu_seconds(pid, each) for each in ours),
            bytes_moved=sum(map(processes.bytes_moved, children)),
        )

    def _users_children(self, parent: psutil.Process) -> list[int]:
        found = []
        for child in parent.children():
            with ignoring(psutil.Error):
                if child.pid not in self._rays_pids and not is_ours(child.cmdline()):
                    found += [child.pid, *(each.pid for each in child.children(recursive=True))]
        return found

    def _actors_are_idle(self) -> bool:
        """Say whether the loop cannot be waiting for one, as with `ref.future().result()`."""
        actors = read_current_status(self._launch.folder)["actors"]
        return all(each["state"] == ActorState.READY and not each["doing"] for each in actors)

    def _end_the_launch(self, seconds: float) -> None:
        frames = sys._current_frames()
        threads = sorted(threading.enumerate(), key=lambda each: each is not self._thread)
        stacks = "\n".join(
            f"Thread {each.name}\n{''.join(traceback.format_stack(frames[each.ident]))}"
            for each in threads
            if each.ident in frames and not each.name.startswith(_NOT_THE_USERS)
        )
        evidence = (
            f"for {seconds:.0f} s its loop has waited for a lock or a child while no thread, child "
            f"or kept actor worked, where its longest step took {self._longest:.2g} s"
        )
        text = f"the driver has deadlocked: {evidence}. Its stacks are recorded"
        with ignoring(OSError):
            self._launch.warn(DRIVER, _KIND, text, stacks=stacks[:LONGEST])
        error = f"the driver has deadlocked: {evidence}. The same command goes on"
        self._fail(Ending(RunState.FAILED, "hang", [evidence], DRIVER, error))
