"""Lets another process tell this one from its actor's earlier and later ones."""

import asyncio

import ray


class Incarnation:
    """A base of raykeep's Ray actors. Ray repeats a call that is in flight to the next process."""

    async def worker_id(self) -> str:
        return str(ray.get_runtime_context().get_worker_id())

    async def outlive(self, worker_id: str) -> None:
        """Return once that worker has been replaced."""
        if worker_id == await self.worker_id():
            await asyncio.Future()
