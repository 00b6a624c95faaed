"""Lets the ranks of `torch.distributed` agree, for a joint write outside a kept actor's own."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from raykeep.checkpoint.errors import CheckpointError
from raykeep.checkpoint.joint import RankAgreement

T = TypeVar("T")
R = TypeVar("R")


class DefaultGroup(RankAgreement):
    """The ranks of the default process group."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def agree(self, work: Callable[[], T], decide: Callable[[list[T]], R]) -> R:
        results = self._from_each(work)
        decision: R = self._from_each(lambda: None if self.rank else decide(results))[0]
        return decision

    def _from_each(self, work: Callable[[], Any]) -> list[Any]:
        own: tuple[Any, str | None]
        failure, outcomes = None, [(None, None)] * self.size
        try:
            own = work(), None
        except Exception as error:  # the other ranks are waiting to hear
            failure, own = error, (None, str(error))
        dist.all_gather_object(outcomes, own)
        if errors := [text for _, text in outcomes if text is not None]:
            raise CheckpointError(errors[0]) from failure
        return [value for value, _ in outcomes]
