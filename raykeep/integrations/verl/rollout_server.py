"""Defines the raykeep server that holds one of verl's rollout servers, and guards its engine.

verl sends requests only to an engine that is awake and has the policy's weights. After a death
that no longer follows from its order of calls, so requests wait here until it is true again.
"""

import asyncio
import inspect
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import ray

import raykeep
from raykeep.integrations.engines import unless_dead

# These have nothing to act on in a process that has yet to start its engine.
_NEEDLESS_WITHOUT_AN_ENGINE = (
    *("wait_for_requests_to_drain", "clear_kv_cache", "start_profile", "stop_profile"),
)
_OF_THE_DRIVER = *_NEEDLESS_WITHOUT_AN_ENGINE, "release_kv_cache", "resume_kv_cache"


class Ready(NamedTuple):
    """A server's or a receiver's answer when a push may begin."""

    process: str
    has_had_weights: bool = True


class RolloutServer(raykeep.KeptActor):
    """A push goes `expect_push`, `begin_push`, `was_pushed` and `serve`. A death undoes them."""

    def __init__(self, cls: type, is_colocated: bool, /, *args: Any, **kwargs: Any) -> None:
        self._server = cls(*args, **kwargs)
        self._is_colocated = is_colocated
        self._process = uuid.uuid4().hex
        self._engine = asyncio.Lock()  # held while it starts, sleeps, pauses or resumes
        self._changed = asyncio.Event()
        self._has_engine = self._is_asleep = self._engine_is_paused = False
        self._expects_push = self._was_pushed = self._has_had_weights = self._is_serving = False
        self._is_paused = self._rejects = False  # as the driver last asked
        self._held = self._running = 0  # requests
        # From a restart until the next push begins.
        self._is_new = ray.get_runtime_context().was_current_actor_reconstructed

    @raykeep.setup
    async def launch_server(self, *args: Any, **kwargs: Any) -> None:
        """After a death a colocated engine waits for the next push, when the GPU is free."""
        self._launch = args, kwargs
        if not (self._is_colocated and self._is_new):
            await self._start_engine()

    async def start_asleep(self) -> None:
        if not self._expects_push:  # Ray has repeated the call, and the ranks may be busy by now
            return
        try:
            await self._start_engine()
        except Exception as error:  # which may have left processes or memory behind
            raise SystemExit from error
        await self.sleep()

    async def generate(self, /, *args: Any, **kwargs: Any) -> Any:
        self._held += 1
        try:
            await self._until(lambda: self._rejects or (self._is_serving and not self._is_paused))
        finally:
            self._held -= 1
        if self._rejects:  # so that verl's client asks another server
            from verl.workers.rollout.replica import TokenOutput

            step = getattr(self._server, "global_steps", None)
            return TokenOutput(
                token_ids=[], stop_reason="aborted", extra_fields={"global_steps": step}
            )
        self._running += 1
        try:
            return await self._call("generate", *args, **kwargs)
        finally:
            self._running -= 1
            self._changed.set()

    async def needs_the_driver(self) -> bool:
        """Say whether requests wait here for a push that verl does not know to be due."""
        return bool(self._held) and not self._is_serving

    async def make_way(self) -> None:
        """Finish the requests that the engine has begun, and give the GPU to the ranks."""
        self._is_serving = self._was_pushed = False
        await self._until(lambda: not self._running or self._engine_is_paused)
        can_drain = hasattr(self._server, "wait_for_requests_to_drain")
        if can_drain and self._has_engine and not self._is_asleep:  # as data-parallel engines need
            await self._call("wait_for_requests_to_drain")
        await self.sleep()

    async def sleep(self) -> None:
        self._is_serving = self._was_pushed = False
        async with self._engine:
            if self._has_engine and not self._is_asleep:
                await self._call("sleep")
                self._is_asleep = True

    async def wake_up(self, /, *args: Any, **kwargs: Any) -> None:
        if self._has_engine:
            self._is_asleep = False
            await self._call("wake_up", *args, **kwargs)

    async def abort_all_requests(self, /, *args: Any, **kwargs: Any) -> Any:
        self._is_paused, self._rejects = True, kwargs.get("reject_request", False)
        self._changed.set()
        async with self._engine:
            if not self._has_engine or self._is_asleep:
                return {"aborted_count": 0, "request_ids": []}
            result = await self._call("abort_all_requests", *args, **kwargs)
            self._engine_is_paused = True
        self._changed.set()
        return result

    async def resume_engine_generation(self) -> None:
        """Leave that to `open_submission_gate`, which verl calls next."""

    async def open_submission_gate(self) -> None:
        await self.resume_generation()

    async def resume_generation(self) -> None:
        self._is_paused = self._rejects = False
        await self._let_requests_in()

    async def expect_push(self) -> bool:
        """Hold new requests from now on. Says whether the engine has been started."""
        self._is_serving, self._was_pushed, self._expects_push = False, False, True
        if self._is_colocated:
            await self.make_way()
        return self._has_engine

    async def begin_push(self) -> Ready | None:
        is_awake = self._is_colocated and not self._is_asleep
        self._was_pushed = self._expects_push and self._has_engine and not is_awake
        self._is_new = self._is_new and not self._was_pushed
        return Ready(self._process, self._has_had_weights) if self._was_pushed else None

    async def was_pushed(self) -> bool:
        return self._was_pushed

    async def serve(self) -> None:
        if self._was_pushed:
            self._is_serving = self._has_had_weights = True
            self._is_asleep = self._expects_push = False
            await self._let_requests_in()

    def __ray_call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(self._server, *args, **kwargs)

    async def _start_engine(self) -> None:
        async with self._engine:
            if not self._has_engine:
                await self._call("launch_server", *self._launch[0], **self._launch[1])
                self._has_engine = True

    async def _let_requests_in(self) -> None:
        async with self._engine:
            if self._engine_is_paused and self._is_serving and not self._is_paused:
                self._engine_is_paused = False
                await self._call("resume_generation")
        self._changed.set()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if not inspect.isawaitable(result := getattr(self._server, name)(*args, **kwargs)):
            return result
        return await unless_dead(lambda: getattr(self._server, "engine", None), result)


def server_class(cls: type) -> Any:
    """Return a `RolloutServer` that also has each other public method of verl's class."""
    names = [name for name, _ in inspect.getmembers(cls, inspect.isfunction) if name[0] != "_"]
    methods = {name: _forwarding(name) for name in names if not hasattr(RolloutServer, name)}
    return type(cls.__name__, (RolloutServer,), {"__module__": __name__, **methods})


def _forwarding(name: str) -> Callable[..., Any]:
    async def method(self: RolloutServer, /, *args: Any, **kwargs: Any) -> Any:
        if name in _NEEDLESS_WITHOUT_AN_ENGINE and not self._has_engine:
            return None
        if name == "get_server_address":  # which verl asks for as it starts the servers
            await self._start_engine()
        elif self._is_new and name not in _OF_THE_DRIVER and not name.startswith("get_"):
            # Ray repeats the calls of a push that is over. The engine would wait in one for ever.
            raise raykeep.RaykeepError(f"{name} has reached a server that has just restarted")
        return await self._call(name, *args, **kwargs)

    method.__name__ = name
    return method
