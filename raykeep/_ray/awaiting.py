"""Tells whether an asyncio task awaits an `ObjectRef`, which its stack does not show."""

import asyncio
from typing import Any

from raykeep.util.log import ignoring


def awaits_a_ref(task: "asyncio.Task[Any]") -> bool:
    """Ray awaits a ref through `asyncio.wrap_future`, on a future that holds the ref."""
    waiter = getattr(task, "_fut_waiter", None)
    with ignoring(ValueError):  # an empty cell
        return any(
            hasattr(cell.cell_contents, "object_ref")
            for callback, _ in getattr(waiter, "_callbacks", None) or ()
            for cell in getattr(callback, "__closure__", None) or ()
        )
    return False
