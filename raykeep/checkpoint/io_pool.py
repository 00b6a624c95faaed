"""Runs I/O jobs on a few threads, or in the caller if memory is too short to start any."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

from raykeep.util.log import ignoring

T = TypeVar("T")


class IOPool:
    def __init__(self, size: int, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        with ignoring(RuntimeError):  # "can't start new thread"
            for _ in range(size):
                thread = threading.Thread(target=self._work, name=name, daemon=True)
                thread.start()
                self._threads.append(thread)

    def submit(self, job: Callable[..., None], *args: Any) -> "Future[None]":
        """Queue a job. Jobs begin in the order given."""
        future: Future[None] = Future()
        if self._threads:
            self._jobs.put(partial(_run, future, job, args))
        else:
            _run(future, job, args)
        return future

    def close(self) -> None:
        """Wait for the jobs, and end the threads."""
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        for job in iter(self._jobs.get, None):
            job()


def share_out(
    items: Iterable[T], work: Callable[[Iterator[T]], None], count: int, name: str
) -> None:
    """Run `work` on `count` threads, which take the items in order. Any error stops them all."""
    pending, lock, stopped = iter(items), threading.Lock(), threading.Event()

    def take() -> T | None:
        with lock:
            return None if stopped.is_set() else next(pending, None)

    def run() -> None:
        try:
            work(iter(take, None))
        finally:
            stopped.set()

    with closing(IOPool(count, name)) as threads:
        try:
            for future in [threads.submit(run) for _ in range(count)]:
                future.result()
        finally:
            stopped.set()


def _run(future: "Future[None]", job: Callable[..., None], args: tuple[Any, ...]) -> None:
    try:
        job(*args)
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(None)
