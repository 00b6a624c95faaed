"""Says what a stuck replay waits for, and ends a replay that blocks."""

import os
import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import psutil

from raykeep.context import Launch
from raykeep.errors import Diverged
from raykeep.probe.processes import cpu_seconds
from raykeep.rules.stillness import Activity, Stillness, time_allowed
from raykeep.store.warnings import write_warning, write_warning_once
from raykeep.util.log import reporting
from raykeep.util.periodic import Periodic

_POLL_SECONDS = 0.5
_POLLING_CPU_SHARE = 0.1  # a replay that polls for what is gone is still too
_FOR_A_RANK = 4  # which may wait for a peer that is busy, as with compiling


def warn(launch: Launch, actor: str, text: str, kind: str = "waiting", **more: Any) -> None:
    with reporting("recording a warning"):
        write_warning(launch.folder, launch.number, actor, kind, text, **more)


def warn_once(launch: Launch, actor: str, text: str, kind: str) -> None:
    with reporting("recording a warning"):
        write_warning_once(launch.folder, launch.number, actor, kind, text)


def seconds_to_warn(launch: Launch, call_timeout: float | None) -> float:
    """Return the seconds after which a wait is reported, which is before `call_timeout` ends it."""
    return min(launch.timeouts.overdue, (call_timeout or float("inf")) / 2)


class ReportedWaits:
    """Picks the waits to report: the first of a kind, and one twice as long as the last reported.

    So a slow save is no warning at every step, and does not silence a later one that hangs.
    """

    def __init__(self) -> None:
        self._last: dict[Hashable, tuple[object, float]] = {}

    def is_news(self, kind: Hashable, wait: object, seconds: float) -> bool:
        """Note that `wait` has lasted `seconds` so far. True at most once for each wait."""
        last, lasted = self._last.get(kind, (None, 0.0))
        if wait is not last and seconds < 2 * lasted:
            return False
        self._last[kind] = wait, seconds
        return wait is not last


def _line_in(method: str, thread: int) -> str:
    """Name the line of `method` that a thread is at, and the function that it has called there."""
    stack = traceback.extract_stack(sys._current_frames()[thread])
    for frame, inner in zip(stack, [*stack[1:], None], strict=True):
        if frame.name == method:
            return f"at {frame.filename}:{frame.lineno}" + (f", in {inner.name}" if inner else "")
    return f"in {stack[-1].name}"


class _Replayed(NamedTuple):
    method: str
    seconds: float  # that it took at first
    thread: int


class ReplayWatch:
    """Calls `on_blocked`, from a thread of its own, if a replayed call does not return.

    That is after `call_timeout`, or once the process has been still for long. Time in which it
    `is_excused`, as while it waits for another kept actor's recovery, does not count.
    """

    def __init__(
        self,
        launch: Launch,
        actor: str,
        call_timeout: float | None,
        *,
        is_rank: bool,
        is_excused: Callable[[], bool],
        on_blocked: Callable[[Diverged], object],
    ) -> None:
        self._launch = launch
        self._actor = actor
        self._call_timeout = call_timeout
        self._factor = _FOR_A_RANK if is_rank else 1
        self._is_excused = is_excused
        self._on_blocked = on_blocked
        self._call: _Replayed | None = None
        self._begun = 0  # calls
        self._lasted, self._still = Stillness(), Stillness(_POLLING_CPU_SHARE)
        self._reported = ReportedWaits()

    @contextmanager
    def running(self) -> Iterator[None]:
        (periodic := Periodic("watching a replay", _POLL_SECONDS, self._poll)).start()
        try:
            yield
        finally:
            periodic.stop()

    @contextmanager
    def over(self, method: str, seconds: float) -> Iterator[None]:
        self._begun += 1
        self._call = _Replayed(method, seconds, threading.get_ident())
        try:
            yield
        finally:
            self._call = None

    def _poll(self) -> None:
        begun, call = self._begun, self._call
        now = None
        if call is not None and not self._is_excused():
            children = [each.pid for each in psutil.Process().children(recursive=True)]
            now = Activity(begun, sum(map(cpu_seconds, [os.getpid(), *children])))
        seconds = self._lasted.add(now and Activity(begun), _POLL_SECONDS)
        still = self._still.add(now, _POLL_SECONDS)
        if call is None or not seconds:
            return
        overdue = seconds - 2 * call.seconds
        is_late = overdue >= seconds_to_warn(self._launch, self._call_timeout)
        text = (
            f"the replay of {call.method} has waited {seconds:.0f} s "
            f"{_line_in(call.method, call.thread)}, where the call took {call.seconds:.2g} s"
        )
        allowed = time_allowed(self._launch.timeouts.still, call.seconds) * self._factor
        if overdue >= (self._call_timeout or float("inf")) or still >= allowed:
            self._on_blocked(Diverged(text))
        elif is_late and self._reported.is_news(call.method, call, seconds):
            warn(self._launch, self._actor, f"{self._actor}: {text}")
