"""Runs jobs on the one thread that touches the user's object."""

import asyncio
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NoReturn, TypeVar

from raykeep.probe.calls import follow_strands

T = TypeVar("T")
_FIRST_LOOK, _LATER_LOOKS = 0.001, 0.1  # seconds


class UserThread:
    """Runs jobs in order, with an event loop for `async` methods.

    The loop runs between jobs and never under a plain method, which may therefore call
    `asyncio.run`. A job that raises is fatal: `on_failure` ends the process.
    """

    def __init__(self, on_failure: Callable[[BaseException], NoReturn]) -> None:
        self._on_failure = on_failure
        self._home = asyncio.get_running_loop()
        self._loop = asyncio.SelectorEventLoop()  # `AsyncWatch` cannot see into uvloop's
        follow_strands(self._loop)
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._wake = asyncio.Event()
        self._turning = False
        self.while_waiting: Callable[[], None] | None = None  # for the running job's `wait_for`
        threading.Thread(target=self._work, name="raykeep-user", daemon=True).start()

    def submit(self, job: Callable[[], T]) -> "asyncio.Future[T]":
        """Queue a job from Ray's event loop, and return a future of its result."""
        future: asyncio.Future[T] = self._home.create_future()
        self.put(lambda: self._deliver(future, job()))
        return future

    def overlap(self, job: Callable[[], Coroutine[Any, Any, T]]) -> "asyncio.Future[T]":
        """Start a coroutine in its turn, and go on to later jobs whenever it waits."""
        future: asyncio.Future[T] = self._home.create_future()
        tasks: list[asyncio.Task[None]] = []

        async def run() -> None:
            try:
                self._deliver(future, await job())
            except asyncio.CancelledError:
                self._home.call_soon_threadsafe(future.cancel)
            except BaseException as error:
                self._on_failure(error)

        def start() -> None:
            tasks.append(self._loop.create_task(run()))
            self.wait_for(asyncio.sleep(0))

        def stop() -> None:
            tasks[0].cancel()
            self.wait_for(asyncio.wait(tasks))

        self.put(start)
        future.add_done_callback(lambda _: self.put(stop) if future.cancelled() else None)
        return future

    def wait_for(self, awaitable: Awaitable[T]) -> T:
        """Run a coroutine to its end, from inside a job."""
        self._turning = True
        if (notify := self.while_waiting) is None:
            return self._loop.run_until_complete(awaitable)
        task = asyncio.ensure_future(awaitable, loop=self._loop)

        def look() -> None:
            if not task.done():
                notify()
                self._loop.call_later(_LATER_LOOKS, look)

        self._loop.call_later(_FIRST_LOOK, look)
        return self._loop.run_until_complete(task)

    def put(self, job: Callable[[], None]) -> None:
        """Queue a job that nobody waits for, from any thread."""
        self._jobs.put(job)
        if self._turning:
            self._loop.call_soon_threadsafe(self._wake.set)

    def _deliver(self, future: "asyncio.Future[T]", result: T) -> None:
        def deliver() -> None:
            if not future.cancelled():
                future.set_result(result)

        self._home.call_soon_threadsafe(deliver)

    def _work(self) -> None:
        asyncio.set_event_loop(self._loop)
        try:
            while True:
                self._wake.clear()
                if self._turning and self._jobs.empty():
                    self._loop.run_until_complete(self._wake.wait())
                else:
                    self._jobs.get()()
        except BaseException as error:
            self._on_failure(error)
