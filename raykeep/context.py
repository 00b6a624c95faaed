"""Holds what a process knows of the run that it belongs to.

It is one value for the process, since `Class.remote()`, a handle and a pickle that is being loaded
have no argument to get it from.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raykeep.fast_tier.client import TierSettings
from raykeep.redaction.recognising import Secret
from raykeep.store.folder import RunFolder, WatchFolder
from raykeep.store.lineage import Change
from raykeep.store.warnings import write_warning
from raykeep.timeouts import DEFAULT, Timeouts


@dataclass(frozen=True)
class Launch:
    """The settings of one start of the driver, which every process of the run shares."""

    folder: RunFolder
    number: int
    namespace: str  # of its actors in Ray
    budget: int
    keep: int
    journal_limit: int
    several_nodes: bool  # at its start
    driver_node: str
    observer: Callable[[Any], Any] | None = None  # makes a kept actor's `ActorObserver`
    timeouts: Timeouts = DEFAULT
    log_level: str | None = None
    # Checkpoints that it does not prune: those that it found beside a damaged mark.
    spared: frozenset[Path] = frozenset()
    settings: dict[str, Any] = field(default_factory=dict, repr=False)  # the run's, by dotted keys
    # The changes that have led to those. A mark says how many it has had.
    changes: tuple[Change, ...] = field(default=(), repr=False)
    will_be_restarted: bool = False  # by a supervisor, if it ends in order to move
    secrets: tuple[Secret, ...] = field(default=(), repr=False)  # that the driver knows of
    fast_tier: TierSettings | None = None  # None for no fast tier

    @property
    def watch(self) -> WatchFolder:
        return self.folder.watch(self.number)

    def warn(self, actor: str, kind: str, text: str, **more: Any) -> None:
        write_warning(self.folder, self.number, actor, kind, text, **more)


@dataclass(frozen=True)
class RunContext:
    """A handle or version that is unpickled here belongs to `launch`, whichever one stored it."""

    launch: Launch
    directory: Callable[[Any], Any] | None = None  # in the driver; see `calls.directory`
    sent_so_far: Callable[[str], tuple[str, int] | None] | None = None  # in a kept actor
    # There too: a name for the next actor that it creates, which a new process gives it again.
    next_child: Callable[[], tuple[str, int]] | None = None
    retrying: Callable[[Any], Any] | None = None  # in a server with `retry_errors`


_current: RunContext | None = None


def current() -> RunContext | None:
    """Return the context: set in the driver during `raykeep.start`, and in each kept actor."""
    return _current


def current_launch() -> Launch | None:
    return _current.launch if _current else None


def set_current(context: RunContext | None) -> None:
    global _current
    _current = context
