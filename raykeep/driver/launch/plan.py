"""Holds what `raykeep.start` is asked for, and refuses values that make no sense."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raykeep.actor.process.observer import ActorObserver
from raykeep.distributed.identity import ActorIdentity
from raykeep.driver.launch.user_callbacks import UserCallbacks
from raykeep.errors import RaykeepError
from raykeep.history.settings import Settings
from raykeep.mirror.address import Address
from raykeep.options import Divergence, Snapshots
from raykeep.store.folder import RunFolder


@dataclass(frozen=True)
class LaunchPlan:
    """The arguments of `raykeep.start`, parsed. Its docstring says what they mean."""

    folder: RunFolder
    settings: Settings | None
    budget: int
    local_dir: Path | None
    keep: int
    journal_limit: int
    room_timeout: float
    grace: float
    ray_init: Mapping[str, Any]
    watch_plain_actors: bool
    snapshots: Snapshots
    divergence: Divergence
    mirror: Address | None
    adopt_mirror: bool
    callbacks: UserCallbacks
    observer: Callable[[ActorIdentity], ActorObserver] | None = None  # only a plugin gives one

    def __post_init__(self) -> None:
        if not isinstance(self.keep, int) or self.keep < 1:
            raise RaykeepError(f"keep must be a whole number from 1, not {self.keep!r}")
        for name, seconds in {"room_timeout": self.room_timeout, "grace": self.grace}.items():
            if not isinstance(seconds, int | float) or not seconds >= 0:
                raise RaykeepError(f"{name} must be a number of seconds, not {seconds!r}")
        for name, kind in {"snapshots": Snapshots, "divergence": Divergence}.items():
            if not isinstance(given := getattr(self, name), kind):
                wanted = f"raykeep.{kind.__name__}(...)"
                raise RaykeepError(f"{name} must be a {wanted}, not {given!r:.80}")
