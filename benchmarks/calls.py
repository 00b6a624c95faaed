"""An empty call to a kept actor beside one to a plain Ray actor.

python scripts/loopback_only.py python -m benchmarks.calls
"""

import asyncio
import statistics
import tempfile
import time
from functools import partial
from types import SimpleNamespace
from typing import Any

import ray

import raykeep
from benchmarks.estimates import ratio_of


@ray.remote(num_cpus=0)
class Plain:
    def call(self) -> None: ...


@ray.remote(num_cpus=0)
class Async:
    async def call(self) -> None: ...

    async def take(self, message: bytes) -> None: ...

    async def hand_over(self, message: bytes) -> None:
        """The least that a kept actor must do: its methods run on a thread of their own."""
        await asyncio.to_thread(len, message)


class Kept(raykeep.KeptActor):
    def call(self) -> None: ...

    @raykeep.readonly
    def read(self) -> None: ...


def milliseconds(method: Any, calls: int = 500) -> float:
    started = time.perf_counter()
    for _ in range(calls):
        ray.get(method.remote())
    return (time.perf_counter() - started) / calls * 1000


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, raykeep.start(folder):
        plain, kept = Plain.remote(), Kept.remote()
        asynchronous = Async.remote()
        methods = {"plain": plain.call, "async": asynchronous.call}
        for name in ("take", "hand_over"):
            remote = partial(getattr(asynchronous, name).remote, bytes(100))
            methods[f"async {name}"] = SimpleNamespace(remote=remote)
        methods |= {"journalled": kept.call, "read-only": kept.read}
        rounds = [{name: milliseconds(each) for name, each in methods.items()} for _ in range(8)]
    for name in methods:
        print(f"{name}: {statistics.median(each[name] for each in rounds[1:]):.2f} ms")
    times = ratio_of(*([each[name] for each in rounds[1:]] for name in ("journalled", "plain")))
    print(f"A journalled call takes {times:.2f} times as long as a plain one")


if __name__ == "__main__":
    main()
