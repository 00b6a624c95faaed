"""Names an actor in its run: alone, or as one rank of a group."""

from typing import NamedTuple


class ActorIdentity(NamedTuple):
    name: str  # of the lone actor or the group, and so of its folder
    rank: int = 0
    size: int = 0  # of the group; 0 for a lone actor
    is_temporary: bool = False  # it lives only to save a checkpoint at an earlier number of ranks

    @property
    def actor(self) -> str:
        """Its name as a caller and a publisher, such as `policy/1`."""
        return f"{self.name}/{self.rank}" if self.size else self.name

    @property
    def group(self) -> str:
        """Its group's name in Ray and the watchdog."""
        return f"{self.name} (old size)" if self.is_temporary else self.name

    @property
    def label(self) -> str:
        """Its own name in Ray and the watchdog. That is `actor`, unless it is temporary."""
        return f"{self.group}/{self.rank}" if self.size else self.group

    def all(self) -> list["ActorIdentity"]:
        """Return every rank of its group, or a lone actor itself."""
        return [self._replace(rank=rank) for rank in range(max(self.size, 1))]
