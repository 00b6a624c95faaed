"""Names the ranks that are steadily slower than their peers, as a throttled GPU is."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from raykeep._ray import gcs
from raykeep.context import Launch
from raykeep.distributed.identity import ActorIdentity
from raykeep.distributed.pace import beyond_peers, times_behind
from raykeep.driver.actors.actor_manager import ActorManager
from raykeep.driver.hooks.base import Loop, RunHook
from raykeep.util.log import ignoring

_TICKS_A_WINDOW = 10  # at least; a window is one step or several
# Uneven batches make some rank the last in each step, but hardly the same one this often.
_WINDOWS, _SLOW_WINDOWS, _SLOW_SHARE = 20, 17, 0.15
_NAMED = 8


@dataclass
class Lateness:
    """One group's record."""

    behind: list[int]
    busy: int = 0
    windows: deque[list[float]] = field(default_factory=lambda: deque(maxlen=_WINDOWS))
    named: set[int] = field(default_factory=set)

    def add(self, behind: list[int], busy: int) -> dict[int, float]:
        """Add a step. Returns the ranks that are newly found slow, with their share of the time."""
        self.behind = [sum(pair) for pair in zip(self.behind, behind, strict=True)]
        self.busy += busy
        if self.busy < _TICKS_A_WINDOW:
            return {}
        self.windows.append(beyond_peers(self.behind, self.busy))
        self.behind, self.busy = [0] * len(behind), 0
        slow = {
            rank: fmean(shares)
            for rank, shares in enumerate(zip(*self.windows, strict=True))
            if rank not in self.named
            and sum(each > 0 for each in shares) >= _SLOW_WINDOWS
            and fmean(shares) >= _SLOW_SHARE
        }
        self.named.update(slow)
        return slow


class SlowRanks(RunHook):
    def __init__(self, launch: Launch, actors: ActorManager) -> None:
        self._launch = launch
        self._actors = actors
        self._groups: dict[ActorIdentity, Lateness] = {}

    def after_step(self, loop: Loop, finished: int, row: Mapping[str, Any]) -> None:
        for first, paces in self._actors.paces.items():
            record = self._groups.setdefault(first, Lateness([0] * first.size))
            if None not in paces and (slow := record.add(*times_behind([*filter(None, paces)]))):
                self._warn(first, slow)

    def _warn(self, first: ActorIdentity, slow: dict[int, float]) -> None:
        ranks = [first._replace(rank=rank) for rank in slow]
        nodes = {gcs.node_label(self._actors.usages[each].node_id) for each in ranks}
        names = ", ".join(each.label for each in ranks[:_NAMED]) + ", ..." * (len(ranks) > _NAMED)
        verb, their = ("is", "its") if len(ranks) == 1 else ("are", "their")
        text = (
            f"{names} on {', '.join(sorted(nodes))} {verb} steadily slower than {their} peers, "
            f"which wait for about {max(slow.values()):.0%} of their time in calls. Look for a "
            "throttled GPU, a busy node or a larger share of the work"
        )
        with ignoring(OSError):  # the run itself reports a folder that fails
            self._launch.warn(ranks[0].label, "slow_rank", text)
