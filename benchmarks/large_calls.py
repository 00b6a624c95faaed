"""Steps with large rollouts beside plain Ray's, and the time of a save by its number of tensors.

    python scripts/loopback_only.py python -m benchmarks.large_calls FOLDER [--mib 200]

In a step a trainer works for a second on a rollout. That comes from the driver, by `ray.put` or as
an argument, or from a rollout actor. The contenders take turns, and raykeep's steps include
its commit and its saves.
"""

import argparse
import os
import statistics
import tempfile
import time

import numpy
import ray
import torch

import raykeep
from benchmarks.arguments import made_folder
from raykeep.util import memory

TURNS, STEPS = 2, 7  # the first step of a turn, beside the other's last writes, does not count


class Roles:
    transient = ("peak",)

    def __init__(self):
        self.total, self.buffer = 0.0, []

    def generate(self, mib, as_tensor):
        return rollout(mib, as_tensor)

    def train(self, batch):
        self.total += float(batch[::1024].sum())
        until = time.thread_time() + 1
        while time.thread_time() < until:
            numpy.sin(numpy.ones(1 << 16))

    def fill(self, count):
        self.buffer = [torch.randn(16) for _ in range(count)]

    @raykeep.readonly
    def watch(self):
        memory.trim()
        self.peak = memory.Peak().__enter__()

    @raykeep.readonly
    def extra_mib(self):
        self.peak.__exit__()
        return (self.peak.most - self.peak.before) >> 20


class Kept(Roles, raykeep.KeptActor):
    pass


def rollout(mib, as_tensor):
    """Its bytes are new each time, so that no journal has them yet."""
    values = numpy.full(mib << 18, time.time() % 1000, numpy.float32)
    return torch.from_numpy(values) if as_tensor else values


def steps(folder, mib):
    ways = {
        "ray.put": lambda _: ray.put(rollout(mib, False)),
        "an argument": lambda _: rollout(mib, False),
        "an actor's array": lambda maker: maker.generate.remote(mib, False),
        "an actor's tensor": lambda maker: maker.generate.remote(mib, True),
    }
    with raykeep.start(folder) as run:
        plain = ray.remote(num_cpus=0)(Roles)
        teams = {"plain": (plain.remote(), plain.remote()), "kept": (Kept.remote(), Kept.remote())}
        run.transient("*")  # it is never resumed
        loop = run.steps(TURNS * STEPS * len(ways) + 1, progress=False)
        next(loop)
        for way, make in ways.items():
            seconds = {name: [] for name in teams}
            ray.get([each.watch.remote() for team in teams.values() for each in team])
            for name, (maker, trainer) in [*teams.items()] * TURNS:
                for step in range(STEPS):
                    began = time.perf_counter()
                    ray.get(trainer.train.remote(make(maker)))
                    if name == "kept":
                        next(loop)
                    seconds[name] += [time.perf_counter() - began] if step else []
            means = {name: statistics.mean(each) for name, each in seconds.items()}
            heaps = {n: ray.get([each.extra_mib.remote() for each in t]) for n, t in teams.items()}
            print(
                f"{way}: plain {means['plain']:.2f} s, kept {means['kept']:.2f} s, "
                f"{means['kept'] / means['plain']:.2f} x; MiB of heap in the maker and the "
                f"trainer: {heaps}",
                flush=True,
            )


def saves(folder):
    seconds = {2_000: [], 20_000: []}
    peer = {count: [] for count in seconds}
    with raykeep.start(folder) as run:
        actors = {count: Kept.remote() for count in seconds}
        for _ in range(4):
            for count, actor in actors.items():
                ray.get(actor.fill.remote(count))
                tensors, began = [torch.randn(16) for _ in range(count)], time.perf_counter()
                run.checkpoint()
                saved = time.perf_counter()
                torch.save(tensors, os.path.join(folder, "peer.pt"))
                seconds[count].append(saved - began)
                peer[count].append(time.perf_counter() - saved)
    for name, its in (("a save", seconds), ("torch.save", peer)):
        few, many = (statistics.median(each[1:]) for each in its.values())
        print(f"{name}: 2,000 tensors {few:.2f} s, 20,000 {many:.2f} s: {many / few:.1f} x")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=made_folder)
    parser.add_argument("--mib", type=int, default=200)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        steps(f"{folder}/steps", given.mib)
        saves(f"{folder}/saves")


if __name__ == "__main__":
    main()
