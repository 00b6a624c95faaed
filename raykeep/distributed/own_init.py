"""Lets a rank's code call `init_process_group` itself, as code written for plain Ray does.

The call replaces the default group with one of its own backend and timeout. The ranks still meet at
raykeep's store, since an address from the first start is wrong once a rank has moved.
"""

import inspect
import itertools
from functools import wraps
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from raykeep.errors import RaykeepError


def allow_own_init(store: Any, rank: int, size: int) -> None:
    original: Any = dist.init_process_group
    counts = itertools.count()
    signature = inspect.signature(distributed_c10d.init_process_group)

    @wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        given = dict(signature.bind(*args, **kwargs).arguments)
        place = given.pop("rank", -1), given.pop("world_size", -1)
        if place[0] not in (-1, rank) or place[1] not in (-1, size):
            raise RaykeepError(
                f"init_process_group was given rank {place[0]} of {place[1]}, and this is rank "
                f"{rank} of its group of {size}; give each rank its own with raykeep.per_rank"
            )
        if dist.is_initialized():
            dist.destroy_process_group()
        prefixed = dist.PrefixStore(f"own/{next(counts)}", store)  # type: ignore[attr-defined]
        original(**given | {"init_method": None, "store": prefixed}, rank=rank, world_size=size)

    for module in (dist, distributed_c10d):
        vars(module)["init_process_group"] = init_process_group
