"""Carries requests from any process of the job to the driver, which is no actor and has no name."""

import asyncio
from typing import Any


class Relay:
    """A base of the watchdog. It stores nothing: Ray repeats both ends' calls to a new process."""

    def __init__(self) -> None:
        self._requests: asyncio.Queue[tuple[str, Any] | None] = asyncio.Queue()
        self._answers: dict[str, asyncio.Future[Any]] = {}

    async def ask_driver(self, key: str, request: Any) -> Any:
        if key not in self._answers:
            self._answers[key] = asyncio.Future()
            self._requests.put_nowait((key, request))
        return await asyncio.shield(self._answers[key])

    async def next_request(self) -> tuple[str, Any] | None:
        """Wait for the next request. None once the launch is over."""
        return await self._requests.get()

    def close_relay(self) -> None:
        self._requests.put_nowait(None)

    async def answer(self, key: str, answer: Any) -> None:
        if waiting := self._answers.pop(key, None):
            waiting.set_result(answer)
