"""How long an actor's background save holds up training, beside a blocking save of the same state.

    python scripts/loopback_only.py python -m benchmarks.stall FOLDER [--gib 0.6] [--rounds 5]

A step is two updates with a pause between them, in which rollouts would be generated. It is timed
with and without a save that the first update sets off, and the pause outlasts that save.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import ray
import torch

import raykeep
from benchmarks.arguments import made_folder
from benchmarks.checkpoint_ways import make_state

JOURNAL_LIMIT = 50_000


class Model(raykeep.KeptActor):
    def __init__(self, size: int) -> None:
        self.model = torch.nn.ParameterDict(make_state(size, "cpu"))

    def update(self, ballast: bytes = b"") -> None:
        """Changes every tensor, so that no shard can be linked."""
        for parameter in self.model.values():
            parameter.data[0] += 1


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def step(model: Any, ballast: int, pause: float) -> float:
    first = timed(lambda: ray.get(model.update.remote(bytes(ballast))))
    time.sleep(pause)
    return first + timed(lambda: ray.get(model.update.remote()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=made_folder, help="on the disk to measure")
    parser.add_argument("--gib", type=float, default=0.6)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    blocking, stalls = [], []
    with (
        tempfile.TemporaryDirectory(dir=arguments.folder) as folder,
        raykeep.start(folder, journal_limit=JOURNAL_LIMIT, keep=1) as run,
    ):
        model = Model.remote(int(arguments.gib * 2**30))
        ray.get(model.update.remote())
        for _ in range(arguments.rounds):
            calm = step(model, 0, pause=0.5)
            blocking.append(timed(run.checkpoint))
            stalls.append(step(model, JOURNAL_LIMIT, pause=2 * max(blocking)) - calm)
    save, stall = statistics.median(blocking), statistics.median(stalls)
    print(f"blocking save {save:.2f} s, stall {stall * 1000:.0f} ms, {stall / save:.1%}")


if __name__ == "__main__":
    main()
