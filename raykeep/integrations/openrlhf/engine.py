"""Defines the server that takes the place of OpenRLHF's vLLM actor.

OpenRLHF wakes an engine before it needs one, and has it sleep before the ranks train. After a death
that no longer follows from its order of calls, so each call here first wakes what it needs.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

import ray

import raykeep
from raykeep.integrations.engines import unless_dead
from raykeep.integrations.openrlhf import patches, ranks
from raykeep.integrations.patching import find

_Theirs: Any = find(patches.ENGINE) or type("Absent", (), {})  # so that it imports anywhere
_WEIGHTS, _ALL = ("weights",), ("weights", "kv_cache")


class Engine(_Theirs, raykeep.KeptActor):  # type: ignore[misc]
    """On the ranks' GPUs, a new process starts vLLM at its first use, when they are idle."""

    async def __init__(self, is_colocated: bool, /, *args: Any, **kwargs: Any) -> None:  # type: ignore[misc]
        self._given = args, kwargs
        self._turn = asyncio.Condition()  # held while vLLM starts, sleeps or wakes
        self._awake: set[str] | None = None  # until it has started
        self._running = 0  # requests
        self._looking = asyncio.Lock()
        self._times_asked = self._times_waited = 0  # to make way; for the ranks after that
        if is_colocated and ray.get_runtime_context().was_current_actor_reconstructed:
            self._times_asked = 1
        else:
            await self._start()

    @raykeep.latest  # so that it waits for no weights
    async def make_way(self) -> None:
        """Finish the requests that have begun, and sleep until every group of ranks is ready."""
        self._times_asked += 1
        await self.sleep()

    @raykeep.latest
    async def sleep(self, level: int = 1) -> None:
        async with self._turn:
            await self._turn.wait_for(lambda: not self._running)
            await self._sleep(level)

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        while True:
            async with self._looking:
                if (asked := self._times_asked) != self._times_waited:
                    await asyncio.to_thread(ranks.wait_until_ready, ranks.ROLES)
                    self._times_waited = asked
            async with self._turn:
                if asked == self._times_asked:
                    return await self._wake(tags or _ALL)

    async def generate_responses(self, *args: Any, **kwargs: Any) -> Any:
        await self.wake_up()
        self._running += 1
        try:
            return await super().generate_responses(*args, **kwargs)
        finally:
            self._running -= 1
            async with self._turn:
                self._turn.notify_all()

    def get_num_unfinished_requests(self) -> int:
        return 0 if self._awake is None else int(super().get_num_unfinished_requests())

    @raykeep.setup
    async def init_process_group(self, *args: Any, **kwargs: Any) -> Any:
        return await self._for_the_policy("init_process_group", (), args, kwargs)

    async def reset_prefix_cache(self) -> None:
        await self._for_the_policy("reset_prefix_cache", (), (), {})

    async def update_weight(self, *args: Any, **kwargs: Any) -> Any:
        return await self._for_the_policy("update_weight", _WEIGHTS, args, kwargs)

    async def update_weight_cuda_ipc(self, *args: Any, **kwargs: Any) -> Any:
        return await self._for_the_policy("update_weight_cuda_ipc", _WEIGHTS, args, kwargs)

    async def _for_the_policy(self, name: str, tags: Sequence[str], args: Any, kwargs: Any) -> Any:
        """Wait for no ranks, as the policy's are in this very call."""
        async with self._turn:
            await self._wake(tags)
            return await self._call(name, *args, **kwargs)

    async def _start(self) -> None:
        await super().__init__(*self._given[0], **self._given[1])
        self._awake = {*_ALL}

    async def _sleep(self, level: int = 1) -> None:
        if self._awake and self._given[1].get("enable_sleep_mode"):
            await self._call("sleep", level)
            self._awake.clear()

    async def _wake(self, tags: Sequence[str]) -> None:
        if self._awake is None:
            try:
                await self._start()
            except Exception as error:  # which may have left processes or memory behind
                raise SystemExit from error
            await self._sleep()
        assert self._awake is not None
        if asleep := [each for each in tags if each not in self._awake]:
            await self._call("wake_up", tags=asleep)
            self._awake.update(asleep)

    async def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return await unless_dead(lambda: self.llm, getattr(super(), name)(*args, **kwargs))
