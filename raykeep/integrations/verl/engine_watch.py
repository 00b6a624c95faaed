"""Fails the calls of a rollout server once its vLLM engine has died, so that the server restarts.

vLLM fails only its generations then. A weight update or a sleep would wait for ever.
"""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

_SECONDS_BETWEEN_LOOKS = 1.0


def watching_its_engine(cls: type) -> Any:
    """Return a subclass of the server's class, in which each public `async` method does that."""
    members = inspect.getmembers(cls, inspect.iscoroutinefunction)
    methods = {name: _watching(cls, name) for name, _ in members if not name.startswith("_")}
    return type(cls.__name__, (cls,), {"__module__": __name__, **methods})


def _watching(cls: type, name: str) -> Callable[..., Any]:
    async def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        work = asyncio.ensure_future(getattr(cls, name)(self, *args, **kwargs))
        try:
            while not (await asyncio.wait([work], timeout=_SECONDS_BETWEEN_LOOKS))[0]:
                if getattr(getattr(self, "engine", None), "errored", False):
                    raise self.engine.dead_error
            return work.result()
        finally:
            work.cancel()

    method.__name__ = name
    return method
