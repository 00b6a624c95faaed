"""Makes a server's request again while the service that it needs does not answer.

A restart would cut off all the other requests, and a busy service fails one of thousands each step.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from raykeep.context import Launch
from raykeep.diagnose.errors import line_that_tells, may_pass_here
from raykeep.store.mark import finished_steps
from raykeep.util.log import ignoring

_PAUSES = 1 / 63, 2 / 63, 4 / 63, 8 / 63, 16 / 63, 32 / 63  # shares of `timeouts.service`
_PAUSES_BEFORE_ANY_STEP = 2  # when a wrong address is likelier than an outage
Work = Callable[[], Awaitable[Any]]


class Patience:
    def __init__(
        self, launch: Launch, label: str, end_process: Callable[[BaseException], NoReturn]
    ) -> None:
        self._launch = launch
        self._label = label
        self._end_process = end_process
        self._warned_at: int | None = None  # the step

    def start(self, request: Work) -> "asyncio.Future[Any]":
        """Start a request at once, so that it keeps its turn. The last try's error is its own."""
        return asyncio.ensure_future(self._until_answered(request(), request))

    async def retrying(self, work: Work) -> Any:
        """Do the same for a part of a request, and end the process as its last error would."""
        try:
            return await self._until_answered(work(), work)
        except Exception as error:
            if may_pass_here(error):
                self._end_process(error)
            raise

    async def _until_answered(self, begun: Awaitable[Any], work: Work) -> Any:
        for tries, share in enumerate(_PAUSES):
            try:
                return await begun
            except Exception as error:
                if may_pass_here(error) != "service":
                    raise
                step = finished_steps(self._launch.folder)
                if not step and tries == _PAUSES_BEFORE_ANY_STEP:
                    raise
                self._warn(step, error)
            await asyncio.sleep(share * self._launch.timeouts.service)
            begun = work()
        return await begun

    def _warn(self, step: int, error: Exception) -> None:
        if step != self._warned_at:
            self._warned_at = step
            text = f"{self._label} makes a request again after {line_that_tells(error)}"
            with ignoring(OSError):
                self._launch.warn(self._label, "retried", text, step=step)
