"""Decides when the fast tier takes memory or disk, when it gives them up, and what it forgets."""

from collections.abc import Sequence
from typing import NamedTuple

from raykeep.util.memory import NodeMemory

_MIB = 1 << 20
_GROWTH_PER_CORE = 4 << 30  # bytes a second, when a core touches new huge pages
_SHORTEST_PAUSE, LONGEST_PAUSE = 0.005, 0.5
_UNOWNED_SECONDS = 1800.0


class Room(NamedTuple):
    """The bytes that are free, the least that taking more must leave, and where all is given up."""

    free: int
    ample: int
    floor: int

    def allows(self, size: int) -> bool:
        return self.free - size >= self.ample

    @property
    def is_short(self) -> bool:
        return self.free < self.floor


def in_memory(node: NodeMemory) -> Room:
    """Return the room before the first kill, by the kernel or by Ray."""
    ceiling = node.used + node.room
    return Room(node.room, max(ceiling // 3, 512 * _MIB), max(ceiling // 5, 256 * _MIB))


def on_disk(used: int, free: int, checkpoints: int) -> Room:
    """Return the room on a disk that must still take `checkpoints` bytes for the run folder.

    Kubernetes evicts pods from a node when a tenth of its disk is left.
    """
    floor = max((used + free) // 8, 512 * _MIB, checkpoints)
    return Room(free, floor * 3 // 2, floor)


def pause(room: Room, cores: int) -> float:
    """Return the seconds in which even the fastest growth does not take memory below the floor."""
    seconds = (room.free - room.floor) / (cores * _GROWTH_PER_CORE)
    return min(max(seconds, _SHORTEST_PAUSE), LONGEST_PAUSE)


def is_abandoned(copies: Sequence[int], checkpoints: Sequence[int], unowned_for: float) -> bool:
    """Say whether no actor will come back for a file, from the positions of its copies.

    A newer durable checkpoint means that the actor has gone on without it, as on another node.
    """
    return max(checkpoints, default=-1) > max(copies, default=-1) or unowned_for > _UNOWNED_SECONDS
