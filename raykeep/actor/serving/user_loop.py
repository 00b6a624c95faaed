"""Runs a server's methods as Ray would: on an event loop if any is `async`, or else on threads."""

import asyncio
import inspect
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from raykeep.probe import calls

_DONE = object()
Around = AbstractContextManager[None]
_NOTHING = nullcontext()


class ExitRequested(Exception):
    """Carries a `SystemExit` or the like, which would stop any event loop that it passed."""


class UserLoop:
    """Jobs begin in the order in which they are given, and never on Ray's own event loop."""

    def __init__(self, *, is_async: bool, concurrency: int) -> None:
        self._loop = asyncio.new_event_loop() if is_async else None
        self._slots = asyncio.Semaphore(concurrency)
        self._threads = ThreadPoolExecutor(concurrency, "raykeep-user")
        if self._loop is not None:
            calls.follow_strands(self._loop)
            threading.Thread(target=self._turn, name="raykeep-user", daemon=True).start()

    def _turn(self) -> None:
        assert self._loop is not None
        asyncio.set_event_loop(self._loop)
        self._loop.run_forever()

    def start(
        self, job: Callable[[], Any], around: Around = _NOTHING, *, counted: bool = True
    ) -> "asyncio.Future[Any]":
        """Start a job, which may return a coroutine. A `counted` one waits for a free slot.

        `around` is entered on the task or the thread that runs it.
        """
        if self._loop is None:
            return asyncio.wrap_future(self._threads.submit(_run_here, job, around))

        async def run() -> Any:
            if not counted:
                return await _run_in_a_loop(job, around)
            async with self._slots:
                return await _run_in_a_loop(job, around)

        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), self._loop))

    async def iterate(
        self, job: Callable[[], Any], around: Around
    ) -> AsyncGenerator[list[Any], None]:
        """Yield the items of the generator that `job` returns, as many at a time as are ready.

        It holds its slot until it ends.
        """
        home, items = asyncio.get_running_loop(), asyncio.Queue[Any]()
        is_wanted = threading.Event()

        def put(item: Any) -> bool:
            calls.in_this_process.on_item()
            home.call_soon_threadsafe(items.put_nowait, item)
            return is_wanted.is_set()

        async def drain_async(generator: Any) -> None:
            async for item in generator:
                put(item)

        def drain() -> Any:
            if inspect.isasyncgen(generator := job()):
                return drain_async(generator)
            return all(map(put, generator))

        is_wanted.set()
        (work := self.start(drain, around)).add_done_callback(lambda _: items.put_nowait(_DONE))
        try:
            while True:
                ready = [await items.get(), *(items.get_nowait() for _ in range(items.qsize()))]
                yield [each for each in ready if each is not _DONE]
                if ready[-1] is _DONE:
                    break
            work.result()
        finally:
            is_wanted.clear()
            work.cancel()


def _run_here(job: Callable[[], Any], around: Around) -> Any:
    try:
        with around:
            return job()
    except (SystemExit, KeyboardInterrupt) as error:
        raise ExitRequested from error
    except StopIteration as error:  # which no future takes
        raise RuntimeError("it raised StopIteration") from error


async def _run_in_a_loop(job: Callable[[], Any], around: Around) -> Any:
    try:
        with around:
            value = job()
            return await value if inspect.iscoroutine(value) else value
    except (SystemExit, KeyboardInterrupt) as error:
        raise ExitRequested from error
