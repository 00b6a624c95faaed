"""Sends weights from the ranks to the servers, all within one push of the ranks.

Rank 0 first calls every server and receiver, which links them: if one dies in the push, the others
restart too, as they may be stuck in a collective. If any is not ready, no rank begins.
"""

import os
import uuid
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import ray
import torch.distributed as dist

import raykeep
from raykeep.integrations.verl.rollout_server import Ready

T = TypeVar("T")


def _from_rank_zero(work: Callable[[], T]) -> T:
    box: list[Any] = [work() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(box, src=0)
    result: T = box[0]
    return result


class _Engine:
    """A process's checkpoint engine, which is made anew whenever one of its peers is.

    An engine keeps its process group from push to push, and Ray never forgets that group's name.
    """

    def __init__(self, renew: Callable[[], Any], engine: Any) -> None:
        self._renew = renew
        self._engine = engine
        self._peers: str | None = None

    def among(self, peers: str) -> Any:
        if peers != self._peers:
            self._engine = self._engine if self._peers is None else self._renew()
            if hasattr(self._engine, "group_name"):
                self._engine.group_name += f"-{peers}"
            self._peers = peers
        return self._engine


class Sender:
    """A rank's end. `worker` is verl's `ActorRolloutRefWorker`."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._engine = _Engine(self._new_engine, worker.checkpoint_engine)
        self._process = uuid.uuid4().hex

    async def push(
        self, step: int | None, backend: str, servers: Sequence[Any], receivers: Sequence[Any]
    ) -> dict[str, Any] | None:
        """Return the engine's metrics, or None if a death has left somebody unprepared."""
        asked = [*receivers, *servers]
        process, ready = _from_rank_zero(
            lambda: (self._process, ray.get([each.begin_push.remote() for each in asked]))
        )
        if None in ready:
            return None
        if backend == "naive":
            # With LoRA, verl sends the base once. A server that has started since lacks it.
            has_files = "dummy" not in self._worker.config.rollout.load_format
            self._worker.base_sync_done = has_files or all(each.has_had_weights for each in ready)
            return await self._worker.update_weights(global_steps=step, mode=backend) or {}
        # An engine that sends differences must start over for a new server too.
        sends_all = self._worker.checkpoint_engine.wire_format == "named_tensors"
        peers = [
            process,
            *(each.process for each in ready[: len(receivers) if sends_all else None]),
        ]
        return await self._across(step, backend, receivers, f"{zlib.crc32(repr(peers).encode()):x}")

    async def _across(
        self, step: int | None, backend: str, receivers: Sequence[Any], peers: str
    ) -> dict[str, Any]:
        """Do what verl's `CheckpointEngineManager` does, with rank 0 in the driver's place."""
        engine, rank, size = self._engine.among(peers), dist.get_rank(), dist.get_world_size()
        called = receivers if rank == 0 else ()
        prepared: list[Any] = [None] * size
        dist.all_gather_object(prepared, engine.prepare())
        prepared += ray.get([each.prepare.remote(peers) for each in called])
        topology = partial(engine.build_topology, size, len(receivers), prepared)
        ours, theirs = _from_rank_zero(topology)
        joining = [each.join.remote(_column(theirs, index)) for index, each in enumerate(called)]
        engine.init_process_group(**_column(ours, rank))
        ray.get(joining)
        receiving = [each.receive.remote(step) for each in called]
        metrics = await self._worker.update_weights(global_steps=step, mode=backend)
        _from_rank_zero(lambda: ray.get(receiving))
        finalizing = [each.finalize.remote() for each in called]
        engine.finalize()
        ray.get(finalizing)
        return metrics or {}

    def _new_engine(self) -> Any:
        from verl.checkpoint_engine import CheckpointEngineRegistry

        config = self._worker.config.rollout.checkpoint_engine
        self._worker.checkpoint_engine = CheckpointEngineRegistry.new(
            config.backend,
            is_master=dist.get_rank() == 0,
            bucket_size=config.update_weights_bucket_megabytes << 20,
            **config.engine_kwargs.get(config.backend, {}),
        )
        return self._worker.checkpoint_engine


def _column(arguments: dict[str, list[Any]], index: int) -> dict[str, Any]:
    """Return one process's arguments. Some engines also name the method, for verl's dispatch."""
    return {name: values[index] for name, values in arguments.items() if name != "method"}


class Receiver(raykeep.KeptActor):
    """A server that holds the `CheckpointEngineWorker` on one GPU of a separate replica."""

    def __init__(self, build: Callable[[], Any], variables: dict[str, str]) -> None:
        os.environ.update(variables)
        # Or verl would make a group of the replica's receivers, which one cannot join again alone.
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        self._build = build
        self._engine = _Engine(self._new_engine, self._new_engine())
        self._process = uuid.uuid4().hex

    def __ray_call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(self._worker, *args, **kwargs)

    def begin_push(self) -> Ready:
        return Ready(self._process)

    def prepare(self, peers: str) -> Any:
        return self._engine.among(peers).prepare()

    def join(self, arguments: dict[str, Any]) -> None:
        self._worker.checkpoint_engine.init_process_group(**arguments)

    async def receive(self, step: int | None) -> None:
        await self._worker.update_weights(global_steps=step)

    def finalize(self) -> None:
        self._worker.checkpoint_engine.finalize()

    def _new_engine(self) -> Any:
        self._worker = self._build()
        return self._worker.checkpoint_engine
