"""Ends a wait for vLLM once its engine has died."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

_SECONDS_BETWEEN_LOOKS = 1.0


async def unless_dead(engine: Callable[[], Any], call: Awaitable[Any]) -> Any:
    """Await the call, and fail it once the `AsyncLLM` has died, so that its server restarts.

    vLLM fails only its generations then. A weight update or a sleep would wait for ever.
    """
    work = asyncio.ensure_future(call)
    try:
        while not (await asyncio.wait([work], timeout=_SECONDS_BETWEEN_LOOKS))[0]:
            if getattr(engine(), "errored", False):
                raise engine().dead_error
        return work.result()
    finally:
        work.cancel()
