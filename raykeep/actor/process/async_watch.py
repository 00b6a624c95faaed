"""Fails an `async` call that is still while other calls wait behind it, as a queue's `get` may be.

A journalled call runs alone, so a later call that would wake it never begins. The probe cannot see
that, since an event loop always seems to wait on a socket, so the readings are taken on the loop.
The call is failed and its actor is not restarted, as a retry would wait in the same way.
"""

import asyncio
import os
import selectors
import sys
from collections.abc import Callable, Coroutine, Iterator
from types import FrameType
from typing import Any

from raykeep.errors import RaykeepError
from raykeep.rules.stillness import Activity, Stillness
from raykeep.state import fingerprint

_READINGS = 6  # in the time that is allowed
_ASYNCIO = os.path.dirname(asyncio.__file__)
_THE_LOOPS_OWN = _ASYNCIO, selectors.__file__, os.path.dirname(os.path.dirname(__file__))
_LOCAL_WAITS = "asyncio.locks", "asyncio.queues"
_PLAIN = "builtins", "collections"  # whose functions cannot see outside the process


class AsyncWatch:
    """Runs one call. `behind` names the methods that wait, or none if this call may be woken."""

    def __init__(
        self, call: Coroutine[Any, Any, Any], behind: Callable[[], list[str]], limit: float
    ) -> None:
        self._call = call
        self._behind = behind
        self._limit = limit
        self._stillness = Stillness()
        self._frames: list[FrameType] = []
        self._timers: list[asyncio.TimerHandle] = []
        self._stuck_before: list[str] = []

    async def run(self, method: str) -> Any:
        self._look_later(asyncio.current_task())
        try:
            return await self._call
        except asyncio.CancelledError:
            if not self._stuck_before:
                raise
            raise RaykeepError(
                f"{method} waits for something that only a later call, such as "
                f"{self._stuck_before[0]}, can bring about. It has been still for "
                f"{self._limit:g} s, and other calls wait behind it, since a journalled call runs "
                'alone. For a queue or an inference server, use options(recovery="restart"), '
                "whose calls overlap as in Ray"
            ) from None
        finally:
            self._next_look.cancel()
            self._stop_listening()

    def _look_later(self, task: Any) -> None:
        self._next_look = task.get_loop().call_later(self._limit / _READINGS, self._look, task)

    def _look(self, task: Any) -> None:
        was_quiet, behind = self._stop_listening(), self._behind()
        frames = list(_frames(self._call))
        self._frames = [f for f in frames if not f.f_code.co_filename.startswith(_ASYNCIO)]
        is_suspect = bool(behind) and self._nothing_can_wake(frames[-1], task.get_loop())
        reading = None
        if is_suspect and was_quiet:
            place = [(each.f_lineno, dict(each.f_locals)) for each in self._frames]
            reading = Activity(fingerprint.of_value("", place))
        if self._stillness.add(reading, self._limit / _READINGS) >= self._limit:
            self._stuck_before = behind
            task.cancel()
        elif is_suspect and sys.getprofile() is None:
            sys.setprofile(self._listen)
        self._look_later(task)

    def _nothing_can_wake(self, innermost: FrameType, loop: Any) -> bool:
        """Say whether it naps or awaits a lock or a queue, with no other task, socket or timer."""
        before, self._timers = self._timers, [t for t in loop._scheduled if not t.cancelled()]
        is_napping = innermost.f_code is asyncio.sleep.__code__
        return (
            (is_napping or innermost.f_globals.get("__name__") in _LOCAL_WAITS)
            and len(asyncio.all_tasks()) == 1
            and len(loop._selector.get_map()) == 1  # the loop's own
            and set(before).isdisjoint(self._timers)  # a long sleep or a timeout ends by itself
        )

    def _listen(self, frame: FrameType, event: str, function: Any) -> None:
        """Stop at the first sign of life: any function that could read a clock, a file or such."""
        if frame in self._frames:
            owner = getattr(function, "__self__", None)
            module = getattr(owner, "__name__", type(owner).__module__)
            if event == "c_call" and module not in _PLAIN:
                self._stop_listening()
        elif event == "call" and not frame.f_code.co_filename.startswith(_THE_LOOPS_OWN):
            self._stop_listening()

    def _stop_listening(self) -> bool:
        """Return whether it was still listening, and so had seen no sign of life."""
        if is_listening := sys.getprofile() == self._listen:
            sys.setprofile(None)
        return is_listening


def _frames(call: Any) -> Iterator[FrameType]:
    while (frame := getattr(call, "cr_frame", None)) is not None:
        yield frame
        call = call.cr_await
