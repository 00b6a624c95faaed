"""Reports a rank's wait for the other nodes, and checks that all resume from one checkpoint.

Supervisors that share no folder cannot agree on one. So the ranks compare what they were offered,
in their process group's own store, before any of them trains.
"""

import importlib
import json
import os
from collections.abc import Sequence
from datetime import timedelta
from functools import wraps
from typing import Any

from raykeep.rules.joint_end import newest_of_all
from raykeep.store import launching
from raykeep.store.launching import Launch
from raykeep.store.rounds import ACROSS_NODES, OFFERS_VARIABLE
from raykeep.util.log import ignoring

_PATIENCE = timedelta(minutes=2)  # for a rank that is slow to start, or that has no hook


def attach() -> None:
    c10d: Any = importlib.import_module("torch.distributed.distributed_c10d")
    original, launch = c10d.init_process_group, Launch.of_this_process()
    offers = json.loads(os.environ[OFFERS_VARIABLE])
    assert launch is not None

    @wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        launching.note_a_hook(launch, "waits", "")
        original(*args, **kwargs)
        size = c10d.get_world_size()
        spans_nodes = size > int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        launching.note_a_hook(launch, "joins", ACROSS_NODES * spans_nodes)
        if offers is not None and spans_nodes:
            _compare(launch, offers, c10d._get_default_store(), c10d.get_rank(), size)

    c10d.init_process_group = init_process_group


def _compare(launch: Launch, offers: Sequence[str], store: Any, rank: int, size: int) -> None:
    """End this rank if a node lacks its checkpoint. Its supervisor then offers the common one."""
    keys = [f"raykeep/offers/{each}" for each in range(size)]
    store.set(keys[rank], json.dumps(offers))
    if not offers:
        return
    with ignoring(RuntimeError):  # such as the timeout
        store.wait(keys, _PATIENCE)
        common = newest_of_all([offers, *map(json.loads, store.multi_get(keys))])
        if common != offers[:1]:
            launching.note_a_hook(launch, "shares", json.dumps(common))
            os._exit(1)
