"""Places a group that is brought back at its old number of ranks, to save its last step."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from ray.util.placement_group import remove_placement_group

from raykeep._ray import gcs
from raykeep.driver.cluster import placement
from raykeep.driver.cluster.placement import Options
from raykeep.errors import RaykeepError

_SECONDS_TO_PLACE, _SECONDS_TO_GROW = 10.0, 600.0


@contextmanager
def places(ranks: list[Options], count: int) -> Iterator[list[Options]]:
    """Yield the options of `count` ranks, given the new ones', or raise if there is no room.

    They borrow the places that the user has given the new ranks. Any others get a placement group.
    """
    is_placed = not isinstance(ranks[0].get("scheduling_strategy"), str | None)
    borrowing = ranks[:count] if is_placed else []
    others = [dict(ranks[rank % len(ranks)]) for rank in range(len(borrowing), count)]
    if not others:
        yield borrowing
        return
    for each in others if is_placed else ():  # whose bundles have kept them on separate GPUs
        each.update(scheduling_strategy=None, num_gpus=math.ceil(each.get("num_gpus", 0)))
    others, made = placement.in_a_placement_group(others)
    assert made is not None
    try:
        if not made.wait(_SECONDS_TO_GROW if gcs.cluster_may_grow() else _SECONDS_TO_PLACE):
            raise RaykeepError("the cluster has no room for that")
        yield borrowing + others
    finally:
        remove_placement_group(made)
