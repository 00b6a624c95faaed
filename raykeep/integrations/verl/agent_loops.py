"""Makes verl's agent loop workers and reward workers servers, whose requests outlast a death.

A V1 agent loop worker replies at once, and puts its rollouts into TransferQueue later. Here that
request stays in flight until they are all there, so that Ray makes it again to a new process.
"""

import asyncio
from collections import Counter
from types import SimpleNamespace
from typing import Any

import ray
from ray import cloudpickle

import raykeep


class _StaysInFlight:
    """Goes before `AgentLoopWorkerTQ`."""

    background_tasks: set[asyncio.Task[None]]
    _done_before: frozenset[str] | set[str] = frozenset()

    async def roll_out(self, batch: Any) -> None:
        if ray.get_runtime_context().was_current_actor_reconstructed:
            self._done_before = await _clear_the_unfinished(batch) | self._done_before
        earlier = set(self.background_tasks)
        await self.generate_sequences(batch)  # type: ignore[attr-defined]
        await asyncio.gather(*self.background_tasks - earlier)

    async def _run_prompt(self, prompt: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if prompt["uid"] in self._done_before:
            self._done_before -= {prompt["uid"]}
        else:
            await super()._run_prompt(prompt, *args, **kwargs)  # type: ignore[misc]

    async def _run_agent_loop(self, *args: Any, **kwargs: Any) -> Any:
        """verl would only log an error here, and train on padding in place of the rollout."""
        run = super()._run_agent_loop  # type: ignore[misc]
        return await raykeep.retrying(lambda: run(*args, **kwargs))


async def _clear_the_unfinished(batch: Any) -> set[str]:
    """Remove what a dead worker has left of unfinished prompts, and return the others' ids."""
    import transfer_queue
    from verl.utils.tensordict_utils import get_non_tensor_data

    partition = "val" if get_non_tensor_data(batch, "validate", False) else "train"
    tags = (await transfer_queue.async_kv_list(partition)).get(partition, {})
    given = set(batch["uid"])
    # One that is not there any more has been sampled, or dropped.
    unfinished = {uid for uid in given if tags.get(uid, {}).get("status") in ("pending", "running")}
    if left := [key for key in tags if key not in given and key.split("_")[0] in unfinished]:
        await transfer_queue.async_kv_clear(left, partition)
    return given - unfinished


class _Dispatcher:
    """Stands for a V1 worker's handle in the driver, which must not wait for `roll_out`."""

    def __init__(self, handle: Any, in_flight: list[Any]) -> None:
        def dispatch(batch: Any) -> Any:
            in_flight.append(handle.roll_out.remote(batch))
            return ray.put(None)

        self._handle = handle
        self.generate_sequences = SimpleNamespace(remote=dispatch)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_handle"), name)


class _Pinned:
    """Arrives as its value, and keeps the plain actors in that value alive until the job ends.

    Ray reports it as an error if a restarting actor's arguments hold handles that it counts.
    """

    def __init__(self, value: Any) -> None:
        self._pickled = cloudpickle.dumps(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (self._pickled,)


class AgentLoops:
    def __init__(self, *, is_v1: bool) -> None:
        self._is_v1 = is_v1
        self._made: Counter[str] = Counter()
        self._in_flight: list[Any] = []

    def with_options(self, actor_class: Any, options: dict[str, Any]) -> Any:
        """Return what stands for `actor_class.options(...)`, or None if it is to stay plain."""
        from verl.experimental.agent_loop import AgentLoopWorker
        from verl.experimental.reward_loop.reward_loop import RewardLoopWorker
        from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ

        cls = actor_class.__ray_actor_class__
        if issubclass(cls, RewardLoopWorker):
            return self._server(raykeep.wrap(actor_class), "reward_loop_worker", options)
        if issubclass(cls, AgentLoopWorker) and not self._is_v1:
            return self._server(raykeep.wrap(actor_class), "agent_loop_worker", options)
        if not issubclass(cls, AgentLoopWorkerTQ.__ray_actor_class__):
            return None
        bases = _StaysInFlight, raykeep.wrap(actor_class)
        staying = type(cls.__name__, bases, {"__module__": __name__})
        server = self._server(staying, "agent_loop_worker", options)
        return SimpleNamespace(
            remote=lambda *args, **more: _Dispatcher(server.remote(*args, **more), self._in_flight)
        )

    def raise_any_error(self) -> None:
        """Raise what verl's own wait for a dispatch would have."""
        if asked := list(self._in_flight):
            done, _ = ray.wait(asked, num_returns=len(asked), timeout=0)
            for each in done:
                self._in_flight.remove(each)
            ray.get(done)

    def _server(self, cls: Any, kind: str, options: dict[str, Any]) -> Any:
        name = f"{kind}_{self._made[kind]}"  # verl draws another at each launch
        self._made[kind] += 1
        own = {"name": name, "recovery": "restart", "retry_errors": True}
        server = cls.options(**options | own)

        def remote(*args: Any, **kwargs: Any) -> Any:  # of which the first is the config
            return server.remote(*args[:1], *map(_Pinned, args[1:]), **kwargs)

        return SimpleNamespace(remote=remote)
