"""Implements `raykeep.retrying`, for work in a server whose error would never leave it."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from raykeep import context

T = TypeVar("T")


async def retrying(work: Callable[[], Awaitable[T]]) -> T:
    """Await `work()`. In a server with `retry_errors`, its errors are treated as a request's are.

    So `work` may be called again, or the server restarted. Anywhere else it is called once.
    """
    run = context.current()
    result: T = await (run.retrying(work) if run and run.retrying else work())
    return result
