"""Fails an `async` call that waits for a later call to its own actor, such as a queue's `get`.

A journalled call runs alone, so that later one would never begin. A slow call must not be taken for
such a wait, so every sign has to be there for two looks in a row: a call behind it shares one of
its attributes, nothing else runs in the process, and it awaits one of asyncio's own primitives or
polls plain values.
"""

import asyncio
import os
import sys
from collections.abc import Callable, Coroutine, Iterator
from types import FrameType
from typing import Any

from raykeep.errors import RaykeepError

_ASYNCIO = os.path.dirname(asyncio.__file__)
_PRIMITIVES = tuple(os.path.join(_ASYNCIO, name) for name in ("locks.py", "queues.py"))
_TIMERS = {"timeout", "timeout_at", "wait_for", "call_later", "call_at"}
_PURE = {"builtins", "collections"}

# Takes the attributes that the waiting code mentions. Names a waiting call that does so too.
FindBehind = Callable[[set[str]], str | None]


async def unless_stuck(
    call: Coroutine[Any, Any, Any], method: str, find_behind: FindBehind, seconds: float
) -> Any:
    watch = _Watch(call, find_behind, seconds)
    try:
        return await call
    except asyncio.CancelledError:
        if watch.stuck_on is None:
            raise
        raise RaykeepError(
            f"{method} waits for something that only a later call, such as {watch.stuck_on}, can "
            "bring about, and a journalled call runs alone. For a queue or an inference server, "
            'use options(recovery="restart"), whose calls overlap as in Ray'
        ) from None
    finally:
        watch.stop()


def _frames(call: Any) -> Iterator[FrameType]:
    while (frame := getattr(call, "cr_frame", None)) is not None:
        yield frame
        call = call.cr_await


class _Watch:
    def __init__(self, call: Any, find_behind: FindBehind, seconds: float) -> None:
        self._call, self._find_behind, self._seconds = call, find_behind, seconds
        self._task = asyncio.current_task()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._look)
        self._last: object = None  # where it was at the last look, if that was suspect
        self._own: list[FrameType] = []
        self._wakings = 0
        self._is_profiling = False
        self.stuck_on: str | None = None

    def stop(self) -> None:
        self._timer.cancel()
        self._stop_profiling()

    def _stop_profiling(self) -> None:
        if self._is_profiling:
            sys.setprofile(None)
            self._is_profiling = False

    def _look(self) -> None:
        was_pure, frames = self._is_profiling, list(_frames(self._call))
        self._stop_profiling()
        self._timer = asyncio.get_running_loop().call_later(self._seconds, self._look)
        own = self._own = [f for f in frames if not f.f_code.co_filename.startswith(_ASYNCIO)]
        names, innermost = {name for f in own for name in f.f_code.co_names}, frames[-1].f_code
        is_polling = innermost is asyncio.sleep.__code__
        is_suspect = (
            (is_polling or innermost.co_filename in _PRIMITIVES)
            and len(asyncio.all_tasks()) == 1
            and _TIMERS.isdisjoint(names)
            and sys.getprofile() is None
        )
        if not is_suspect or (behind := self._find_behind(names)) is None:
            self._last = None
            return
        # With the numbers among its variables, which move if it counts its tries.
        place = [
            (f.f_lasti, [v for v in f.f_locals.values() if type(v) in (int, float)]) for f in own
        ]
        if was_pure and place == self._last and (self._wakings > 1 or not is_polling):
            self.stuck_on = behind
            assert self._task is not None
            self._task.cancel()
            return
        self._last, self._wakings, self._is_profiling = place, 0, True
        sys.setprofile(self._on_event)

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        """Count the call's wakings, and give up once it calls anything that could see outside."""
        if frame in self._own:
            self._wakings += event == "call" and frame is self._own[-1]
            owner = getattr(function, "__self__", None)
            module = getattr(owner, "__name__", type(owner).__module__)
            if event == "c_call" and module not in _PURE:
                self._stop_profiling()
        elif event == "call" and frame.f_back in self._own:
            is_asyncios = frame.f_code.co_filename.startswith(_ASYNCIO)
            if not is_asyncios:
                self._stop_profiling()
