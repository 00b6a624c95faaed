"""Lets the ranks of a launched training agree, through their own process group."""

import itertools
import os
import socket
from collections.abc import Callable
from typing import Any, TypeVar

from raykeep.distributed.coordinator import Barrier, StoreCoordinator
from raykeep.errors import RaykeepError
from raykeep.store.launching import Launch
from raykeep.util.imported import imported

T = TypeVar("T")
_SECONDS_TO_MEET = 300.0  # well within the ten minutes for which NCCL lets the others wait
_meetings = itertools.count()


def _group() -> Any:
    dist = imported("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def all_are_launched() -> bool:
    """Say whether every rank runs under `raykeep launch`. One that does not would never answer."""
    if (dist := _group()) is None:
        return True
    if os.environ.get("LOCAL_WORLD_SIZE") == str(size := dist.get_world_size()):
        return True
    name = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')}-{next(_meetings)}"
    ranks = StoreCoordinator(dist.distributed_c10d._get_default_store, dist.get_rank(), size)
    return ranks.barrier(Barrier(name, _SECONDS_TO_MEET))


class Ranks:
    """Every rank makes one at the same point, and makes the same calls of it."""

    def __init__(self, launch: Launch) -> None:
        self._dist = _group()
        self.rank: int = self._dist.get_rank() if self._dist else 0
        self.size: int = self._dist.get_world_size() if self._dist else 1
        places = self.gather((launch.id, launch.supervisor, socket.gethostname()))
        own = places[self.rank]
        self.on_this_node = [rank for rank, each in enumerate(places) if each == own]
        # The rank that reports to this one's supervisor, which under srun has several nodes.
        self.reporter = next(rank for rank, each in enumerate(places) if each[:2] == own[:2])

    def gather(self, value: T) -> list[T]:
        """Return each rank's value."""
        values = [value] * self.size
        if self.size > 1:
            self._dist.all_gather_object(values, value)
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """Return each rank's result of `work`. A refusal on one of them is raised on all."""
        try:
            own: T | RaykeepError = work()
        except RaykeepError as error:
            self.gather(RaykeepError(str(error)))
            raise
        results = self.gather(own)
        if refusal := next((each for each in results if isinstance(each, RaykeepError)), None):
            raise refusal
        return results  # type: ignore[return-value]
