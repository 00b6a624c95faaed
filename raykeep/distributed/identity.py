"""An actor's place in its run: alone, or as one rank of a group."""

from typing import NamedTuple


class ActorIdentity(NamedTuple):
    name: str  # of the lone actor or the group, and so of its folder
    rank: int = 0
    size: int = 0  # of the group; 0 for a lone actor
    is_temporary: bool = False  # it lives only to save a checkpoint at an earlier number of ranks

    @property
    def actor(self) -> str:
        return f"{self.name}/{self.rank}" if self.size else self.name

    @property
    def group(self) -> str:
        """As Ray and the watchdog know it."""
        return f"{self.name} (old size)" if self.is_temporary else self.name

    @property
    def label(self) -> str:
        """This actor, as Ray and the watchdog know it."""
        return f"{self.group}/{self.rank}" if self.size else self.group

    def all(self) -> list["ActorIdentity"]:
        return [self._replace(rank=rank) for rank in range(max(self.size, 1))]
