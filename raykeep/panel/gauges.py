"""Publishes the panel's figures to Prometheus through Ray, which puts `ray_` before each name."""

from collections.abc import Iterator
from typing import Any

import ray
from ray.util.metrics import Gauge

from raykeep.panel.figures import Figures
from raykeep.store.folder import RunFolder
from raykeep.store.states import ActorState

EVERY_SECONDS = 4.0  # Ray forgets a value that is not set between two of its reports
_ACTOR = "role", "rank"

# Each with its labels besides `run`.
GAUGES: dict[str, tuple[str, tuple[str, ...]]] = {
    "step": ("Steps finished", ()),
    "steps": ("Steps in all", ()),
    "step_seconds": ("Mean time of a recent step", ()),
    "seconds_left": ("Time to the last step at that pace", ()),
    "useful_share": ("Share of the time not lost to deaths or saves", ()),
    "seconds_lost": ("Time lost to deaths", ()),
    "recovering": ("1 while an actor or the driver is coming back", ()),
    "value": ("A number that the last step logged", ("name",)),
    "incidents": ("Deaths", ("cause",)),
    "actor_ready": ("1 if the actor takes calls", _ACTOR),
    "actor_restarts": ("Restarts of the actor", _ACTOR),
    "actor_memory_bytes": ("Host memory of the actor and its children", _ACTOR),
    "actor_call_seconds": ("Age of the call in flight", _ACTOR),
    "node_memory_bytes": ("Host memory in use", ("host",)),
    "node_memory_limit_bytes": ("Where the kernel kills", ("host",)),
    "node_memory_threshold_bytes": ("Where Ray kills", ("host",)),
    "node_memory_growth_bytes": ("Steady growth of its actors in a step", ("host",)),
    "fast_tier_bytes": ("Size of the fast tier", ("host", "place")),
    "checkpoint_step": ("Step of the newest checkpoint", ("role",)),
    "checkpoint_bytes": ("Its size", ("role",)),
    "checkpoint_seconds": ("Time that it took", ("role",)),
    "checkpoint_peak_memory_bytes": ("Peak memory of the process meanwhile", ("role",)),
}


def readings(summary: dict[str, Any]) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    """Yield each gauge's name, its value, and its labels' values."""
    yield from ((name, summary[name], ()) for name, (_, labels) in GAUGES.items() if not labels)
    yield from (("value", v, (name,)) for name, v in summary["values"].items() if name != "step")
    yield from (("incidents", count, (cause,)) for cause, count in summary["causes"].items())
    for actor in summary["actors"]:
        who = actor["role"], str(actor["rank"] or 0)
        yield "actor_ready", actor["state"] == ActorState.READY, who
        yield "actor_restarts", actor["restarts"], who
        yield "actor_memory_bytes", actor["memory"], who
        yield "actor_call_seconds", summary["now"] - (actor["since"] or summary["now"]), who
    for node in summary["nodes"]:
        yield "node_memory_bytes", node["used"], (node["host"],)
        yield "node_memory_limit_bytes", node["limit"], (node["host"],)
        yield "node_memory_threshold_bytes", node["ray_threshold"], (node["host"],)
        yield "node_memory_growth_bytes", sum(node["growth"].values()), (node["host"],)
        tier = node["fast_tier"] or {}
        yield "fast_tier_bytes", tier.get("in_memory", 0), (node["host"], "memory")
        yield "fast_tier_bytes", tier.get("on_disk", 0), (node["host"], "disk")
    for role, save in {each["actor"]: each for each in reversed(summary["checkpoints"])}.items():
        yield "checkpoint_step", save["step"], (role,)
        yield "checkpoint_bytes", save["size"], (role,)
        yield "checkpoint_seconds", save["seconds"], (role,)
        yield "checkpoint_peak_memory_bytes", save["peak_memory"], (role,)


class Gauges:
    """Sets the gauges. The process must be connected to Ray."""

    def __init__(self, folder: RunFolder) -> None:
        self._figures = Figures(folder)
        self._gauges: dict[str, Gauge] = {}

    def publish(self) -> None:
        summary = self._figures.summary()
        for name, value, label_values in readings(summary):
            if isinstance(value, int | float) and ray.is_initialized():
                description, labels = GAUGES[name]
                if name not in self._gauges:
                    self._gauges[name] = Gauge(f"raykeep_{name}", description, ("run", *labels))
                tags = dict(zip(labels, label_values, strict=True), run=summary["path"])
                self._gauges[name].set(float(value), tags)
