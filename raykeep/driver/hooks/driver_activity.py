"""Reads what the driver's own threads and children do, for the watch on stalls."""

import os
import threading
from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any

import psutil

from raykeep._ray import submissions
from raykeep.driver.actors.ray_actors import RayActors
from raykeep.probe import frames, processes
from raykeep.probe.activity import Work, totals_of
from raykeep.rules.stillness import Activity, NewCalls, Stillness
from raykeep.util.daemons import is_ours
from raykeep.util.log import ignoring

_DEBUGGERS = {"bdb", "pydevd", "_pydevd_bundle"}


class DriverActivity:
    """It is made on the thread that runs the user's block."""

    def __init__(self, rays_pids: Collection[int], window: float) -> None:
        self._rays_pids = rays_pids
        self.thread = threading.current_thread()
        self.work, self.quiet = Work(window), Stillness()
        self._new, self._advances, self._seen = NewCalls(), 0, 0
        self._children: list[int] = []
        self._lock = threading.Lock()
        self._waited = self._longest_wait = 0.0  # in waits that have a timeout

    def watching_its_calls(self) -> AbstractContextManager[None]:
        """Count a new call of a task or a plain actor as progress. A kept actor counts its own."""
        return submissions.calls_watched(self._on_submit, but=(RayActors.__module__,))

    def _on_submit(self, label: str, arguments: list[Any], refs: Any) -> None:
        is_plain = all(isinstance(each, str | float | int | None) for each in arguments)
        with self._lock:
            self._advances += self._new.is_new(label, tuple(arguments) if is_plain else None)

    def advance(self) -> None:
        self._advances += 1

    def sample(self, tick: float) -> None:
        seen, self._seen = self._seen, self._advances
        is_moving = seen != self._seen or self._add_work(tick) or self._waits_for_a_person()
        self.quiet.add(None if is_moving else Activity(None), tick)
        timeout = 0.0 if is_moving else self._timeout_now()
        self._waited = min(self._waited + tick, timeout)
        self._longest_wait = 0.0 if is_moving else max(self._longest_wait, self._waited)

    def _add_work(self, tick: float) -> bool:
        """Read the threads and the children, and say whether they move data fast."""
        pid, children = os.getpid(), self._users_children(psutil.Process())
        totals = totals_of(children)
        for each in filter(frames.is_the_users, threading.enumerate()):
            # One that is found in Ray only polls, however fast.
            if (own := each.native_id) and not frames.waits_in_ray(frames.of_thread(each.ident)):
                totals[own] = processes.cpu_seconds(pid, own), processes.bytes_moved(pid, own)
        is_busy = children != self._children or processes.waits_for_a_disk(pid, totals)
        self._children = children
        return self.work.add(totals, tick, is_busy=is_busy)

    def _waits_for_a_person(self) -> bool:
        stack = self._stack()
        may_ask = any("input" in each.f_code.co_names for each in stack[:1])
        return may_ask or not _DEBUGGERS.isdisjoint(map(frames.package_of, stack))

    def _users_children(self, parent: psutil.Process) -> list[int]:
        found = []
        for child in parent.children():
            with ignoring(psutil.Error):
                if child.pid not in self._rays_pids and not is_ours(child.cmdline()):
                    found += [child.pid, *(each.pid for each in child.children(recursive=True))]
        return found

    def _stack(self) -> frames.Stack:
        return frames.of_thread(self.thread.ident)

    def waits_in_ray(self) -> bool:
        return frames.waits_in_ray(self._stack())

    def timeout(self) -> float:
        """Return how long it has meant to wait: now, or else since its last progress."""
        return max(self._timeout_now(), self._longest_wait)

    def _timeout_now(self) -> float:
        """Return the timeout of the wait that it is in, as of `ray.get` or `Event.wait`, or 0."""
        waits = (each for each in self._stack() if frames.is_rays_or_pythons(each))
        given = (f.f_locals.get("timeout") for f in waits if "timeout" in f.f_code.co_varnames)
        return max((each for each in given if isinstance(each, int | float)), default=0.0)

    def stacks(self) -> str:
        own = frames.as_text(f"Thread {self.thread.name}", self._stack())
        return "\n".join([own, *frames.of_other_threads([self.thread.ident])])
