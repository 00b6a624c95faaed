"""Keeps Ray from placing anything on a node or a GPU, with idle actors that hold its resources.

That also works for placement groups of the user's own, needs no labels, and changes nothing in the
cluster: the holders end with the watchdog.
"""

import time
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raykeep._ray import gcs
from raykeep.store.bad_nodes import BadPlace
from raykeep.util.log import ignoring
from raykeep.watchdog.capacity import Resources

_START_SECONDS = 20.0
_OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}


class RaykeepHold:
    def gpus(self) -> list[str]:
        return [*map(str, ray.get_gpu_ids())]


class Holds:
    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._holders: list[Any] = []
        # Each one that is starting, with its answer and the GPU that it is meant for, if one.
        self._starting: list[tuple[Any, Any, str | None]] = []
        self._deadline = 0.0

    def __bool__(self) -> bool:
        return bool(self._holders or self._starting)

    @property
    def is_settled(self) -> bool:
        return not self._starting

    def add(self, place: BadPlace, soon_free: Resources) -> None:
        """Take what is free there, and queue for what a process is about to give up.

        Ray chooses the GPU. So for a single one all are taken, and the good ones let go again.
        """
        labels, wanted = gcs.node_labels(), place.resources if place.gpu is None else ["GPU"]
        for node, free in gcs.node_resources(free=True).items():
            if labels.get(node) == place.node:
                rest = {name: free.get(name, 0) for name in wanted if name != "GPU"}
                gpus = [{"GPU": 1.0}] * int(free.get("GPU", 0) * ("GPU" in wanted))
                leaving = {name: n for name, n in soon_free.items() if name in wanted}
                if leaving.get("GPU", 0) > 1:
                    gpus += [{"GPU": 1.0}] * int(leaving.pop("GPU"))
                for asks in (rest, *gpus, leaving):
                    if any(asks.values()):
                        self._start(node, asks, place.gpu)
        self._deadline = time.monotonic() + _START_SECONDS

    def _start(self, node: str, asks: Mapping[str, float], gpu: str | None) -> None:
        options = {option: asks.get(name, 0) for name, option in _OPTIONS.items()}
        holder: Any = ray.remote(RaykeepHold).options(
            **options,
            resources={name: n for name, n in asks.items() if n and name not in _OPTIONS},
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            namespace=self._namespace,
        )
        holder = holder.remote()
        self._starting.append((holder, holder.gpus.remote(), gpu))

    def poll(self) -> None:
        """Once all have started, or had the time to, let go of the good GPUs."""
        refs = [ref for _, ref, _ in self._starting]
        if not refs:
            return
        _, late = ray.wait(refs, num_returns=len(refs), timeout=0)
        if late and time.monotonic() < self._deadline:
            return
        for holder, ref, gpu in self._starting:
            held = []
            with ignoring(RayError):
                held = ray.get(ref, timeout=0)
            if gpu is None or gpu in held:
                self._holders.append(holder)
            else:
                ray.kill(holder)
        self._starting = []

    def release(self) -> None:
        for holder in [*self._holders, *(each for each, _, _ in self._starting)]:
            ray.kill(holder)
        self._holders, self._starting = [], []
