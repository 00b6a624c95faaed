"""Trims, warns of or restarts an actor or the driver whose host or GPU memory keeps growing.

It acts at the end of each step, since a leak can fill a node between two polls of the watchdog.
"""

import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from raykeep._ray import runtime
from raykeep.actor.process.control import MemoryUsage
from raykeep.context import Launch
from raykeep.distributed.identity import ActorIdentity
from raykeep.driver.actors.actor_manager import ActorManager
from raykeep.driver.hooks.base import Loop, RunHook
from raykeep.driver.launch.ending import StartingAgain
from raykeep.fast_tier.client import node_memory
from raykeep.rules.creep import LEAST_STEPS, Action, Growth, Trend, action_for, is_news
from raykeep.store import documents
from raykeep.store.folder import DRIVER
from raykeep.store.memory_history import DriverRestart, Forecast
from raykeep.util import gpu_memory, memory
from raykeep.util.log import ignoring
from raykeep.util.memory import amount

_WORTH_A_LAUNCH = 256 << 20  # less may be the driver's warm-up, on a node that others have filled


class _Holding(NamedTuple):
    """One process's memory on its node, or on one GPU."""

    actor: ActorIdentity | None  # None for the driver
    gpu: str | None

    @property
    def label(self) -> str:
        return self.actor.label if self.actor else DRIVER

    @property
    def restarts_with(self) -> str:
        return self.actor.name if self.actor else DRIVER

    def amount(self, size: float) -> str:
        return amount(size) + " of GPU memory" * (self.gpu is not None)


@dataclass
class _Track:
    worker_id: str = ""
    trend: Trend = field(default_factory=Trend)
    told_of_a_trim: bool = False
    rate_when_warned: float | None = None
    trimmed: bool = False  # in this stretch of growth, to no avail
    hoped_for: int | None = None  # the size below which the last restart has helped
    restarts_help: bool = True


class MemoryCreep(RunHook):
    def __init__(self, launch: Launch, actors: ActorManager) -> None:
        self._launch = launch
        self._actors = actors
        self._tracks: dict[_Holding, _Track] = {}
        self._step = 0
        self._forecast, self._forecast_due = Forecast(), 0.0
        self._leak: str | None = None  # of the driver's, for which the launch is to end

    def on_loop_start(self, loop: Loop) -> None:
        path = DriverRestart.path(self._launch.folder)
        last = documents.read_if_sound(DriverRestart, path, OSError)
        if last is not None and last.launch == self._launch.number - 1:
            self._tracks[_Holding(None, last.gpu)] = _Track(hoped_for=last.hoped_for)

    def between_steps(self, finished: int) -> None:
        if self._leak is not None:
            raise StartingAgain(self._leak)

    def after_step(self, loop: Loop, finished: int, row: Mapping[str, Any]) -> None:
        self._step = finished
        with self._launch.folder.writing():
            self._check(steps_left=loop.total - finished)

    def _check(self, steps_left: int) -> None:
        usages = dict(self._usages())
        found = {holding: self._growth(holding, usage) for holding, usage in usages.items()}
        growing = {holding: growth for holding, growth in found.items() if growth is not None}
        if (driver := _Holding(None, None)) in growing:
            room = node_memory(self._launch.folder, self._monitor).room
            usages[driver] = usages[driver]._replace(headroom=room)
        self._write_forecast(growing, usages)
        rates: Counter[str] = Counter()  # by GPU or node
        for holding, growth in growing.items():
            rates[holding.gpu or usages[holding].node_id] += int(growth.rate)
        relieved: set[str] = set()  # GPUs, nodes and groups whose figures are now out of date
        for holding, growth in sorted(growing.items(), key=lambda item: -item[1].grown):
            usage = usages[holding]
            place = holding.gpu or usage.node_id
            rate = max(rates[place], 1)
            action = action_for(growth, usage.headroom, rate, steps_left)
            if action is not Action.WATCH and relieved.isdisjoint((place, holding.restarts_with)):
                limit_step = self._step + max(usage.headroom, 0) // rate
                if self._act(holding, usage, growth, action, limit_step):
                    relieved |= {place, holding.restarts_with}

    @cached_property
    def _monitor(self) -> memory.Monitor | None:
        return runtime.memory_monitor()

    def _usages(self) -> Iterator[tuple[_Holding, MemoryUsage]]:
        """Yield each one's usage. The driver's headroom is dear, and read only if it grows."""
        size, node = memory.anonymous(os.getpid()), self._launch.driver_node
        own = MemoryUsage(DRIVER, node, size, 0)
        for actor, usage in (*self._actors.usages.items(), (None, own)):
            yield _Holding(actor, None), usage
            for gpu in self._actors.gpus[actor] if actor else gpu_memory.usages():
                on_it = usage._replace(size=gpu.size, headroom=gpu.headroom)
                yield _Holding(actor, gpu.device), on_it

    def _write_forecast(
        self, growing: Mapping[_Holding, Growth], usages: Mapping[_Holding, MemoryUsage]
    ) -> None:
        """Write the growth rates for the panel, which shows each host's memory."""
        forecast = Forecast(self._step)
        for holding, growth in growing.items():
            if growth.steps >= LEAST_STEPS and holding.gpu is None:
                usage = usages[holding]
                forecast.rates.setdefault(usage.node_id, {})[holding.label] = int(growth.rate)
                forecast.rooms[usage.node_id] = usage.headroom
        if (forecast.rates or self._forecast.rates) and time.monotonic() >= self._forecast_due:
            self._forecast, self._forecast_due = forecast, time.monotonic() + 1.0
            with ignoring(OSError):
                documents.write(self._launch.watch.forecast, forecast, durable=False)

    def _growth(self, holding: _Holding, usage: MemoryUsage) -> Growth | None:
        track = self._tracks.setdefault(holding, _Track())
        if track.worker_id != usage.worker_id:
            track.worker_id, track.trimmed, track.trend = usage.worker_id, False, Trend()
        if track.hoped_for is not None and usage.size > track.hoped_for:
            track.restarts_help = False
            self._warn(holding, "creep", "grows in its kept state, which a restart brings back")
        track.hoped_for = None
        track.trend.add(usage.size)
        return track.trend.growth

    def _act(
        self, holding: _Holding, usage: MemoryUsage, growth: Growth, action: Action, limit_step: int
    ) -> bool:
        """Trim the process's memory, warn, or restart it. Says whether memory was freed."""
        track = self._tracks[holding]
        is_worth_a_launch = self._launch.will_be_restarted and growth.grown >= _WORTH_A_LAUNCH
        can_restart = holding.actor is not None or is_worth_a_launch
        restart = action is Action.RESTART and track.restarts_help and can_restart
        if (restart or not track.trimmed) and self._trim(holding, growth):
            return True
        limit = "its GPU's" if holding.gpu else "its node's memory"
        text = (
            f"has grown {holding.amount(growth.rate)} a step since step "
            f"{self._step - growth.steps}, and will meet {limit} limit at step {limit_step}. "
            "Look for what it keeps from step to step"
        )
        if is_news(growth.rate, track.rate_when_warned):
            track.rate_when_warned = growth.rate
            self._warn(holding, "creep", text, limit_step=limit_step)
        return restart and self._restart(holding, usage, usage.size - growth.grown // 4)

    def _trim(self, holding: _Holding, growth: Growth) -> bool:
        """Free the process's garbage, and say whether that was most of the growth."""
        track, of_gpus = self._tracks[holding], holding.gpu is not None
        if holding.actor is not None:
            freed = self._actors.trim(holding.actor, of_gpus=of_gpus)
        else:
            freed = gpu_memory.trim() if of_gpus else memory.trim()
        track.trimmed = True
        if freed < growth.grown / 2:
            return False
        track.worker_id = ""  # which starts a new series
        text = f"held {amount(freed)} of freed heap, which was returned to the system"
        if of_gpus:
            text = f"held {holding.amount(freed)} in garbage, which was collected"
        if not track.told_of_a_trim:
            self._warn(holding, "trimmed", text)
        track.told_of_a_trim = True
        return True

    def _restart(self, holding: _Holding, usage: MemoryUsage, hoped_for: int) -> bool:
        """Restart an actor now, or have the launch end before its next step."""
        grown, actor = f"had grown to {holding.amount(usage.size)}", holding.actor
        if actor is None:
            self._actors.save(self._actors.names)  # where that fails, the next launch replays
            last = DriverRestart(self._launch.number, holding.gpu, hoped_for)
            documents.write(DriverRestart.path(self._launch.folder), last)
            self._leak = f"the driver {grown}"
            self._warn(holding, "restarted", f"{grown}, so the job is restarted between steps")
            return True
        if not self._actors.restart(actor, usage.worker_id):
            return False
        self._tracks[holding].hoped_for = hoped_for
        text = f"{grown}, so it was saved and restarted between calls"
        if actor.name not in self._actors.names:
            text = f"{grown}, so it was restarted, and its requests are made again"
        self._warn(holding, "restarted", text, restarted=[each.label for each in actor.all()])
        return True

    def _warn(self, holding: _Holding, kind: str, text: str, **more: Any) -> None:
        name = holding.label if holding.actor else "the driver"
        self._launch.warn(holding.label, kind, f"{name} {text}", step=self._step, **more)
