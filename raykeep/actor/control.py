"""An actor's memory, as it tells the driver at the end of each step."""

from typing import NamedTuple


class MemoryUsage(NamedTuple):
    worker_id: str
    node_id: str
    size: int  # of its own memory and its children's
    room: int  # on its node, until the first kill
