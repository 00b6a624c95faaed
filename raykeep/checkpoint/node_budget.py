"""Divides one memory budget among the ranks on a node."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raykeep.checkpoint.staging import MIB
from raykeep.util import lock, memory
from raykeep.util.log import ignoring

_TURN_TIMEOUT = 600.0  # then go ahead: a rank that is stuck must not fail the others


def ranks_by_environment() -> int:
    """Return the number of ranks on this node, as torchrun's variable gives it."""
    text = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, int(text)) if text.isdecimal() else 1


def share(budget: int, ranks: int, available: int | None) -> tuple[int, bool]:
    """Return each rank's bytes, and whether the ranks must take turns to stay within them.

    A node that is short of memory gives a quarter of what it has left.
    """
    total = budget if available is None else min(budget, available // 4)
    if total // ranks >= MIB:
        return total // ranks, False
    return max(total, MIB), ranks > 1


@contextmanager
def rank_budget(budget: int, ranks: int | None = None) -> Iterator[int]:
    """Yield this rank's bytes. The block must not wait for a rank, which may await its turn."""
    size, in_turns = share(budget, ranks or ranks_by_environment(), memory.available())
    turn = None
    if in_turns:
        with ignoring(OSError):
            path = Path(tempfile.gettempdir(), f"raykeep-{os.geteuid()}-staging.lock")
            turn = lock.acquire(path, _TURN_TIMEOUT)
    try:
        yield size
    finally:
        if turn is not None:
            turn.release()
