"""Trims, warns of or restarts an actor whose memory keeps growing.

It acts at the end of each step, since a leak can fill a node between two polls of the watchdog.
"""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from raykeep.actor.process.control import MemoryUsage
from raykeep.context import Launch
from raykeep.distributed.identity import ActorIdentity
from raykeep.driver.actors.actor_manager import ActorManager
from raykeep.driver.hooks.base import Loop, RunHook
from raykeep.rules.creep import LEAST_STEPS, Action, Growth, Trend, action_for, is_news
from raykeep.store import documents
from raykeep.store.memory_history import Forecast
from raykeep.util.log import ignoring
from raykeep.util.memory import amount


@dataclass
class _Track:
    worker_id: str = ""
    trend: Trend = field(default_factory=Trend)
    told_of_a_trim: bool = False
    rate_when_warned: float | None = None
    trimmed: bool = False  # in this stretch of growth, to no avail
    before_restart: tuple[int, Growth] | None = None
    restarts_help: bool = True


class MemoryCreep(RunHook):
    def __init__(self, launch: Launch, actors: ActorManager) -> None:
        self._launch = launch
        self._actors = actors
        self._tracks: dict[ActorIdentity, _Track] = {}
        self._step = 0
        self._forecast, self._forecast_due = Forecast(), 0.0

    def after_step(self, loop: Loop, finished: int, row: Mapping[str, Any]) -> None:
        self._step = finished
        with self._launch.folder.writing():
            self._check(steps_left=loop.total - finished)

    def _check(self, steps_left: int) -> None:
        usages = self._actors.usages
        found = {identity: self._growth(identity, usage) for identity, usage in usages.items()}
        growing = {identity: growth for identity, growth in found.items() if growth is not None}
        self._write_forecast(growing)
        rates: Counter[str] = Counter()
        for identity, growth in growing.items():
            rates[usages[identity].node_id] += int(growth.rate)
        relieved: set[str] = set()  # nodes and groups whose figures are now out of date
        for identity, growth in sorted(growing.items(), key=lambda item: -item[1].grown):
            usage = usages[identity]
            rate = max(rates[usage.node_id], 1)
            action = action_for(growth, usage.headroom, rate, steps_left)
            if action is not Action.WATCH and relieved.isdisjoint((usage.node_id, identity.name)):
                limit_step = self._step + max(usage.headroom, 0) // rate
                if self._act(identity, usage, growth, action, limit_step):
                    relieved |= {usage.node_id, identity.name}

    def _write_forecast(self, growing: dict[ActorIdentity, Growth]) -> None:
        """Write the growth rates for the panel."""
        forecast = Forecast(self._step)
        for identity, growth in growing.items():
            if growth.steps >= LEAST_STEPS:
                usage = self._actors.usages[identity]
                forecast.rates.setdefault(usage.node_id, {})[identity.label] = int(growth.rate)
                forecast.rooms[usage.node_id] = usage.headroom
        if (forecast.rates or self._forecast.rates) and time.monotonic() >= self._forecast_due:
            self._forecast, self._forecast_due = forecast, time.monotonic() + 1.0
            with ignoring(OSError):
                documents.write(self._launch.watch.forecast, forecast, durable=False)

    def _growth(self, identity: ActorIdentity, usage: MemoryUsage) -> Growth | None:
        track = self._tracks.setdefault(identity, _Track())
        if track.worker_id != usage.worker_id:
            track.worker_id, track.trimmed, track.trend = usage.worker_id, False, Trend()
        if track.before_restart is not None:
            (before, growth), track.before_restart = track.before_restart, None
            if before - usage.size < growth.grown / 4:
                track.restarts_help = False
                self._warn(
                    identity, "creep", "grows in its kept state, which a restart brings back"
                )
        track.trend.add(usage.size)
        return track.trend.growth

    def _act(
        self,
        identity: ActorIdentity,
        usage: MemoryUsage,
        growth: Growth,
        action: Action,
        limit_step: int,
    ) -> bool:
        """Trim the actor's heap, warn, or restart it. Says whether memory was freed."""
        track = self._tracks[identity]
        restart = action is Action.RESTART and track.restarts_help
        if restart or not track.trimmed:
            freed, track.trimmed = self._actors.trim(identity), True
            if freed >= growth.grown / 2:
                track.worker_id = ""  # which starts a new series
                text = f"held {amount(freed)} of freed heap, which was returned to the system"
                if not track.told_of_a_trim:
                    self._warn(identity, "trimmed", text)
                track.told_of_a_trim = True
                return True
        text = (
            f"has grown {amount(growth.rate)} a step since step {self._step - growth.steps}, and "
            f"will meet its node's memory limit at step {limit_step}. Look for what it keeps from "
            "step to step"
        )
        if is_news(growth.rate, track.rate_when_warned):
            track.rate_when_warned = growth.rate
            self._warn(identity, "creep", text, limit_step=limit_step)
        if not restart or not self._actors.restart(identity, usage.worker_id):
            return False
        track.before_restart = usage.size, growth
        text = f"had grown to {amount(usage.size)}, so it was saved and restarted between calls"
        self._warn(identity, "restarted", text, restarted=[each.label for each in identity.all()])
        return True

    def _warn(self, identity: ActorIdentity, kind: str, text: str, **more: Any) -> None:
        label = identity.label
        self._launch.warn(label, kind, f"{label} {text}", step=self._step, **more)
