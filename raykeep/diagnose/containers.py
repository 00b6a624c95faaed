"""Tells the kernel's kill of a whole container from its last reading, as no witness survives it."""

from typing import NamedTuple

from raykeep.util.memory import amount

_FULL = 0.95  # of the limit
_UNSEEN_SECONDS = 2.0  # between the last reading and the kill, at most


class LastReading(NamedTuple):
    """The memory of a container with `memory.oom.group`, a second or less before its end."""

    used: int
    limit: int
    rise: int  # since the reading a second before

    @property
    def was_full(self) -> bool:
        return self.used + _UNSEEN_SECONDS * max(self.rise, 0) >= _FULL * self.limit

    def __str__(self) -> str:
        rising = f" and rising by {amount(self.rise)} a second" * (self.rise > self.limit / 200)
        return (
            f"its container was last at {self.used / self.limit:.0%} of {amount(self.limit)}"
            f"{rising}, and is killed whole at that limit (memory.oom.group)"
        )
