"""Defines the records of a run's changes of course: new settings, rollbacks, and its fork."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

USER, DIVERGENCE, RECOVERY, MIRROR = "user", "divergence", "recovery", "mirror"


@dataclass(frozen=True)
class Change:
    """Other settings, which hold once `step` steps are finished. A key that is unset is absent."""

    step: int
    time: float
    old: dict[str, Any]
    new: dict[str, Any]

    def describe(self) -> str:
        old, new = self.old, self.new
        return "; ".join(
            f"{key} was {old.get(key, 'not set')!r} and is now {new.get(key, 'not set')!r}"
            for key in sorted(old | new)
        )


def undone(config: Mapping[str, Any], changes: Sequence[Change]) -> dict[str, Any]:
    """Return the config as it was before these changes."""
    earlier = dict(config)
    for change in reversed(changes):
        earlier = {key: v for key, v in earlier.items() if key not in change.new} | change.old
    return earlier


@dataclass(frozen=True)
class Rollback:
    """The run went back to its snapshot of `step`."""

    step: int
    from_step: int | None  # None if it is not known, as after a machine was lost
    time: float
    by: str  # one of the four names above
    launch: int  # the last before it
    reason: str = ""
    skipped: list[int] = field(default_factory=list)  # the steps that are left out from now on
    set_aside: str | None = None  # the folder of the later history, within the run's

    def describe(self) -> str:
        origin = "" if self.from_step is None else f" from step {self.from_step}"
        return f"rolled back{origin} to step {self.step}"


@dataclass(frozen=True)
class Origin:
    """The run and the snapshot that a fork was made from."""

    path: str
    step: int
