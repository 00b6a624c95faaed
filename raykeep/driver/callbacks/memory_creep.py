"""Acts on an actor's creeping memory at the end of a step, which no poll could be in time for."""

import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from raykeep import disk
from raykeep.actor.control import MemoryUsage
from raykeep.context import Launch
from raykeep.distributed.identity import ActorIdentity
from raykeep.driver.actor_manager import ActorManager
from raykeep.memory import amount
from raykeep.store import documents
from raykeep.store.memory_history import Forecast, forecast_path
from raykeep.store.warnings import Alert, write_alert
from raykeep.watchdog.creep import HISTORY, LEAST_STEPS, Action, Growth, action_for, growth_of


@dataclass
class _Case:
    worker_id: str = ""
    series: deque[int] = field(default_factory=lambda: deque(maxlen=HISTORY))
    told: set[str] = field(default_factory=set)
    trimmed: bool = False  # in this stretch of growth, to no avail
    before_restart: tuple[int, Growth] | None = None
    restarts_help: bool = True
    trend: tuple[Growth, int] | None = None  # and the step at which it was last seen


class MemoryCare:
    def __init__(self, launch: Launch, actors: ActorManager) -> None:
        self._launch = launch
        self._actors = actors
        self._cases: dict[ActorIdentity, _Case] = {}
        self._step = 0
        self._forecast, self._forecast_due = Forecast(), 0.0

    def after_step(self, step: int, total: int) -> None:
        self._step, usages = step, self._actors.usages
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
            action = action_for(growth, usage.room, rate, total - step)
            if action is not Action.WATCH and relieved.isdisjoint((usage.node_id, identity.name)):
                limit_step = step + max(usage.room, 0) // rate
                if self._act(identity, usage, growth, action, limit_step):
                    relieved |= {usage.node_id, identity.name}

    def _write_forecast(self, growing: dict[ActorIdentity, Growth]) -> None:
        """Growth shows only at a new high, so it is believed for a while after each."""
        forecast = Forecast(self._step)
        for identity, usage in self._actors.usages.items():
            case = self._cases[identity]
            if identity in growing and growing[identity].steps >= LEAST_STEPS:
                case.trend = growing[identity], self._step
            if case.trend is not None and self._step - case.trend[1] <= case.trend[0].steps // 3:
                forecast.rates.setdefault(usage.node_id, {})[identity.label] = int(
                    case.trend[0].rate
                )
                forecast.rooms[usage.node_id] = usage.room
        if (forecast.rates or self._forecast.rates) and time.monotonic() >= self._forecast_due:
            self._forecast, self._forecast_due = forecast, time.monotonic() + 1.0
            path = forecast_path(self._launch.folder, self._launch.number)
            with suppress(OSError):
                disk.replace_file(path, documents.encode(forecast), durable=False)

    def _growth(self, identity: ActorIdentity, usage: MemoryUsage) -> Growth | None:
        case = self._cases.setdefault(identity, _Case())
        if case.worker_id != usage.worker_id:
            case.worker_id, case.trimmed, case.trend = usage.worker_id, False, None
            case.series.clear()
        if case.before_restart is not None:
            (before, growth), case.before_restart = case.before_restart, None
            if before - usage.size < growth.grown / 4:
                case.restarts_help = False
                self._tell(
                    identity, "creep", "grows in its kept state, which a restart brings back"
                )
        is_new_high = not case.series or usage.size > max(case.series)
        case.series.append(usage.size)
        return growth_of(list(case.series)) if is_new_high else None

    def _act(
        self,
        identity: ActorIdentity,
        usage: MemoryUsage,
        growth: Growth,
        action: Action,
        limit_step: int,
    ) -> bool:
        """Returns whether memory was freed."""
        case = self._cases[identity]
        restart = action is Action.RESTART and case.restarts_help
        if restart or not case.trimmed:
            freed, case.trimmed = self._actors.trim(identity), True
            if freed >= growth.grown / 2:
                case.worker_id = ""  # which starts a new series
                text = f"held {amount(freed)} of freed heap, which was returned to the system"
                self._tell_once(identity, "trimmed", text)
                return True
        text = (
            f"has grown {amount(growth.rate)} a step since step {self._step - growth.steps}, and "
            f"will meet its node's memory limit at step {limit_step}. Look for what it keeps from "
            "step to step"
        )
        self._tell_once(identity, "creep", text, limit_step=limit_step)
        if not restart or not self._actors.restart(identity, usage.worker_id):
            return False
        case.before_restart = usage.size, growth
        text = f"had grown to {amount(usage.size)}, so it was saved and restarted between calls"
        self._tell(identity, "restarted", text, restarted=[each.label for each in identity.all()])
        return True

    def _tell_once(self, identity: ActorIdentity, kind: str, text: str, **more: Any) -> None:
        if kind not in self._cases[identity].told:
            self._cases[identity].told.add(kind)
            self._tell(identity, kind, text, **more)

    def _tell(self, identity: ActorIdentity, kind: str, text: str, **more: Any) -> None:
        alert = Alert(
            identity.label, kind, time.time(), self._step, f"{identity.label} {text}", **more
        )
        write_alert(self._launch.folder, self._launch.number, alert)
