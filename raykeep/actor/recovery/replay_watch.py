"""Says what a stuck replay waits for, and ends a replay that blocks."""

import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil

from raykeep.actor.process.actor_context import ActorContext
from raykeep.actor.process.waits import ReportedWaits, seconds_to_warn, warn
from raykeep.errors import Diverged
from raykeep.probe.processes import cpu_seconds
from raykeep.rules.stillness import Activity, Stillness, time_allowed
from raykeep.util.periodic import Periodic

_POLL_SECONDS = 0.5
_POLLING_CPU_SHARE = 0.1  # a replay that polls for what is gone is still too
_FOR_A_RANK = 4  # which may wait for a peer that is busy, as with compiling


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
    waits for another kept actor, which may be recovering too, does not count.
    """

    def __init__(self, context: ActorContext, on_blocked: Callable[[Diverged], object]) -> None:
        self._context = context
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
        if call is not None and not self._context.outbox.awaited():
            children = [each.pid for each in psutil.Process().children(recursive=True)]
            now = Activity(begun, sum(map(cpu_seconds, [os.getpid(), *children])))
        seconds = self._lasted.add(now and Activity(begun), _POLL_SECONDS)
        still = self._still.add(now, _POLL_SECONDS)
        if call is None or not seconds:
            return
        launch, identity = self._context.launch, self._context.identity
        call_timeout = self._context.watchdog.enrolment.call_timeout
        overdue = seconds - 2 * call.seconds
        is_late = overdue >= seconds_to_warn(launch, call_timeout)
        text = (
            f"the replay of {call.method} has waited {seconds:.0f} s "
            f"{_line_in(call.method, call.thread)}, where the call took {call.seconds:.2g} s"
        )
        allowed = time_allowed(launch.timeouts.still, call.seconds)
        allowed *= _FOR_A_RANK if identity.size else 1
        if overdue >= (call_timeout or float("inf")) or still >= allowed:
            self._on_blocked(Diverged(text))
        elif is_late and self._reported.is_news(call.method, call, seconds):
            warn(launch, identity.label, f"{identity.label}: {text}")
