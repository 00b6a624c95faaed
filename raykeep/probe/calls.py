"""Follows the calls that run in this process, to tell the probe how they get on or wait.

A call may spread over asyncio tasks and an executor's threads. Each of those is a `_Strand` of it,
and a strand that has started no other is where the call waits.
"""

import asyncio
import queue
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from raykeep._ray.awaiting import awaits_a_ref
from raykeep.probe import frames
from raykeep.rules.stillness import NewCalls
from raykeep.store.nodes import Wait, WaitsFor
from raykeep.util.log import reporting

_POLL_SECONDS = 0.01  # a repeated call is work only for the time that it takes beyond this
_BLOCKING_SECONDS = 2.0  # for which a task must have kept its loop, to count as a thread
_SHARE_FOR_LOOKS = 0.01  # of a core, however many calls there are
_NAP_SECONDS = 0.001
_LONGEST_STACKS = 10_000
_STACKS_AT = 3  # times the age from which a call is read. They are written down each second
_SIGNALS = asyncio.Event, asyncio.Condition, asyncio.Queue, threading.Event, threading.Condition
_SIGNALS_MODULES = "asyncio.locks", "asyncio.queues", "threading", "queue"


@dataclass(eq=False)
class _Strand:
    runner: "asyncio.Task[Any] | int"  # a task, or a thread's `ident`
    parent: "asyncio.Task[Any] | int | None" = None
    thread: int = field(default_factory=threading.get_ident)
    waits_for: WaitsFor = WaitsFor.RAY
    seconds: float = 0.0  # for which it has been seen waiting for anything but Ray
    seconds_running: float = 0.0
    python_lead: int = 0  # the looks that have found the GIL taken, less twice the others

    def stack(self) -> frames.Stack:
        if isinstance(self.runner, int) or self.seconds_running:
            return frames.of_thread(self.thread)
        return frames.of_coroutine(self.runner.get_coro())

    def look(self, tick: float) -> None:
        task = None if isinstance(self.runner, int) else self.runner
        is_running = task is None or asyncio.current_task(task.get_loop()) is task
        self.seconds_running = self.seconds_running + tick if is_running else 0.0
        stack = self.stack()
        if frames.waits_in_ray(stack) or (task is not None and awaits_a_ref(task)):
            self.waits_for = WaitsFor.RAY
        elif signal := _signal_awaited(stack):
            self.waits_for = signal
        elif task is None or self.seconds_running >= _BLOCKING_SECONDS:
            self.waits_for = WaitsFor.THREAD
        else:
            self.waits_for = WaitsFor.AWAITABLE
        self.seconds = self.seconds + tick if self.waits_for.may_be_the_cause else 0.0


@dataclass(eq=False)
class _Call:
    id: str
    method: str
    strands: dict[_Strand, None]  # empty once it has ended
    began: float = field(default_factory=time.monotonic)
    own_seconds: float = 0.0  # its longest wait but for Ray or in a pause, once it has been read

    def ends(self) -> list[_Strand]:
        """Return the strands that wait for no other."""
        for each in list(self.strands):
            if not isinstance(each.runner, int) and each.runner.done():
                self.strands.pop(each, None)
        strands = list(self.strands)
        parents = {each.parent for each in strands}
        return [each for each in strands if each.runner not in parents]

    def stack_down_to(self, end: _Strand) -> frames.Stack:
        """Return a strand's stack, and then those of the strands that have led to it."""
        by_runner, stack = {each.runner: each for each in list(self.strands)}, [*end.stack()]
        while parent := by_runner.pop(end.parent or 0, None):
            stack, end = [*stack, *parent.stack()], parent
        return stack


_current: ContextVar[_Call | None] = ContextVar("raykeep_followed_call", default=None)


class CallsInFlight:
    """Any thread may run a call, and the one that talks to the probe looks at them."""

    def __init__(self) -> None:
        self._calls: dict[_Call, None] = {}
        self._lock = threading.Lock()
        self._new = NewCalls()
        self._longest: dict[str, float] = {}  # by method
        self._last_begun: dict[str, float] = {}  # by method, of the calls that have finished
        self._advances, self._repeated_seconds = 0, 0.0
        self._wait: Wait | None = None
        self._unread_seconds = self._pause = 0.0  # since the strands were read, and until they are

    @contextmanager
    def running(self, call_id: str, method: str, arguments: Hashable | None) -> Iterator[None]:
        """Follow a call from the task or thread that runs it. `arguments` is as for `NewCalls`."""
        call = _Call(call_id, method, {_Strand(_runner()): None})
        with self._lock:
            is_new = self._new.is_new(method, arguments)
            self._advances += is_new
            self._calls[call] = None
        outer = _current.get()
        _current.set(call)
        try:
            yield
        finally:
            _current.set(outer)
            seconds = time.monotonic() - call.began
            own = call.own_seconds or seconds
            with self._lock:
                del self._calls[call]
                self._advances += is_new
                self._repeated_seconds += max(seconds - _POLL_SECONDS, 0.0)
                self._longest[method] = max(self._longest.get(method, 0.0), own)
                self._last_begun[method] = max(self._last_begun.get(method, 0.0), call.began)
            call.strands.clear()

    def on_item(self) -> None:
        """Note that the running call, a stream, has given an item."""
        self._advances += 1
        for each in list(call.strands) if (call := _current.get()) else ():
            each.seconds = 0.0

    def look(self, tick: float, after: float) -> dict[str, Any]:
        """Answer the probe, `tick` seconds after the last time. Only calls `after` old are read."""
        self._unread_seconds += tick
        if self._unread_seconds >= self._pause:
            began, self._wait = time.thread_time(), None
            with reporting("looking at the calls in flight"):  # silence would count as a held GIL
                self._wait = self._read_strands(self._unread_seconds, after)
            self._unread_seconds, self._pause = 0.0, (time.thread_time() - began) / _SHARE_FOR_LOOKS
        wait = self._wait and vars(self._wait)
        return {"advances": self._advances, "repeated": self._repeated_seconds, "wait": wait}

    def _read_strands(self, tick: float, after: float) -> Wait | None:
        with self._lock:
            old = [each for each in self._calls if time.monotonic() - each.began >= after]
        ends = [(call, strand) for call in old for strand in call.ends()]
        for call, strand in ends:
            strand.look(tick)
            call.own_seconds = max(call.own_seconds, strand.seconds + after)
        return self._likeliest_cause(ends, after) if ends else None

    def _likeliest_cause(self, ends: list[tuple[_Call, _Strand]], after: float) -> Wait:
        longest = max(strand.seconds for _, strand in ends)

        def order(end: tuple[_Call, _Strand]) -> tuple[object, ...]:
            call, strand = end
            is_known = call.method in self._longest
            return not strand.waits_for.may_be_the_cause, not is_known, strand.waits_for

        call, strand = min((end for end in ends if end[1].seconds >= longest / 2), key=order)
        if strand.waits_for == WaitsFor.THREAD:
            strand.python_lead += 1 if _is_the_gil_taken() else -2
        title = f"{'Thread' if strand.seconds_running else 'Task'} of {call.method}"
        stack = frames.as_text(title, call.stack_down_to(strand))
        stacks = "\n".join([stack, *frames.of_other_threads([strand.thread])])
        return Wait(
            call.id,
            call.method,
            strand.waits_for,
            strand.seconds + after,
            self._longest.get(call.method),
            is_overtaken=self._last_begun.get(call.method, 0.0) > call.began,
            place=frames.users_place(stack),
            stacks=stacks[:_LONGEST_STACKS] * (time.monotonic() - call.began >= _STACKS_AT * after),
            runs_python=strand.python_lead > 0,
        )


in_this_process = CallsInFlight()


def follow_strands(loop: asyncio.AbstractEventLoop) -> None:
    """Have each task and executor's job that a call starts on this loop count as a part of it."""
    run_in_executor = loop.run_in_executor

    def new_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        task = asyncio.Task(coroutine, loop=loop, **options)
        if (call := _current.get()) is not None and call.strands:  # or it has ended
            call.strands[_Strand(task, _runner())] = None
        return task

    def new_job(executor: Any, func: Callable[..., Any], *arguments: Any) -> Any:
        """Its parameters have asyncio's names, by which vLLM passes them."""
        call, parent = _current.get(), _runner()
        if call is None or not isinstance(executor, ThreadPoolExecutor | None):
            return run_in_executor(executor, func, *arguments)

        def job() -> Any:
            call.strands[strand := _Strand(threading.get_ident(), parent)] = None
            try:
                return func(*arguments)
            finally:
                call.strands.pop(strand, None)

        return run_in_executor(executor, job)

    loop.set_task_factory(new_task)
    loop.run_in_executor = new_job  # type: ignore[method-assign, assignment]


def _is_the_gil_taken() -> bool:
    """Say whether another thread keeps the GIL until it is made to yield."""
    for _ in range(3):
        began = time.monotonic()
        time.sleep(_NAP_SECONDS)
        if time.monotonic() - began < sys.getswitchinterval():
            return False
    return True


def _runner() -> "asyncio.Task[Any] | int":
    loop = asyncio._get_running_loop()
    return (loop and asyncio.current_task(loop)) or threading.get_ident()


def _signal_awaited(stack: frames.Stack) -> WaitsFor | None:
    """Tell a wait on an event or a queue that is the actor's own attribute from one on another."""
    if not stack or stack[0].f_globals.get("__name__") not in _SIGNALS_MODULES:
        return None
    methods = [each for each in stack if each.f_code.co_varnames[:1] == ("self",)]
    inner = [m for m in methods if m.f_globals.get("__name__") in _SIGNALS_MODULES]
    signals = [m.f_locals.get("self") for m in inner]
    signals = [each for each in signals if isinstance(each, (*_SIGNALS, queue.Queue))]
    outer = [m for m in methods if not frames.is_plumbing(m.f_code.co_filename)]
    held = list(getattr(outer[-1].f_locals.get("self"), "__dict__", {}).values()) if outer else []
    if any(each is signal for each in held for signal in signals):
        return WaitsFor.LATER_CALL
    return WaitsFor.SIGNAL if frames.package_of(stack[0]) == "asyncio" else None
