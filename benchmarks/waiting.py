"""Actors that wait as for a GPU, kept and plain: what a step pays for a state that all changes.

    python scripts/loopback_only.py python -m benchmarks.waiting FOLDER

Both mostly sleep, so they run at the same time, half a step apart. The state is in host memory,
so this leaves out a GPU's transfer. A step's time runs from the end of the one before.
"""

import argparse
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import mean

import ray
import torch

import raykeep
from benchmarks.estimates import excess_of
from raykeep.store.folder import RunFolder
from raykeep.store.timings import read_saves
from tests.support.runs import incidents, kill_actor

WARM_UP = 3  # steps, in which the copies get their pages
TENSORS, SHARE_OF_TRAINING = 256, 0.6


class Sampler:
    def generate(self, seconds):
        time.sleep(seconds)
        return torch.ones(16, 1024)


class Trainer:
    def __init__(self, gib):
        torch.manual_seed(0)
        self.state = [torch.rand(int(gib * 2**28) // TENSORS) for _ in range(TENSORS)]

    def train(self, samples, seconds):
        until = time.monotonic() + seconds
        for each in self.state:
            each.add_(samples.mean())
        time.sleep(max(until - time.monotonic(), 0))

    def total(self):
        return sum(each.sum().item() for each in self.state)


class KeptSampler(Sampler, raykeep.KeptActor):
    @raykeep.readonly
    def generate(self, seconds):
        return super().generate(seconds)


class KeptTrainer(Trainer, raykeep.KeptActor):
    @raykeep.readonly
    def total(self):
        return super().total()


def seconds_of(steps, sampler, trainer, seconds, after=0.0):
    time.sleep(after)
    ends = [time.monotonic()]
    for _ in steps:
        samples = ray.get(sampler.generate.remote(seconds * (1 - SHARE_OF_TRAINING)))
        ray.get(trainer.train.remote(samples, seconds * SHARE_OF_TRAINING))
        ends.append(time.monotonic())
    return [b - a for a, b in pairwise(ends)]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--gib", type=float, default=1)
    parser.add_argument("--seconds", type=float, default=20, help="of a step")
    parser.add_argument("--steps", type=int, default=9)
    given = parser.parse_args()
    given.folder.mkdir(parents=True)
    steps, seconds, folder = WARM_UP + given.steps, given.seconds, RunFolder(given.folder / "run")
    with raykeep.start(folder.path) as run, ThreadPoolExecutor(1) as thread:
        ours = KeptSampler.remote(), KeptTrainer.options(name="trainer").remote(given.gib)
        actor = ray.remote(num_cpus=0)
        theirs = actor(Sampler).remote(), actor(Trainer).remote(given.gib)
        ray.get([ours[1].total.remote(), theirs[1].total.remote()])
        beside = thread.submit(seconds_of, range(steps), *theirs, seconds, seconds / 2)
        kept = seconds_of(run.steps(steps, progress=False), *ours, seconds)
        plain = beside.result()
        kill_actor(folder.path, "trainer")  # to show that the steps have bought a recovery
        assert ray.get(ours[1].total.remote()) == ray.get(theirs[1].total.remote())
    saves = [each.step for each in read_saves(folder.actor("trainer").history.saves).recent]
    print(
        f"A step with {given.gib:g} GiB of state: {excess_of(kept[WARM_UP:], plain[WARM_UP:]):+.2%}"
        f"; plain {mean(plain[WARM_UP:]):.3f} s, raykeep {mean(kept[WARM_UP:]):.3f} s, over the "
        f"last {given.steps} of {steps} steps\n"
        f"  each step adds: {' '.join(f'{a - b:.2f}' for a, b in zip(kept, plain, strict=True))}\n"
        f"  the trainer saved after steps {saves}\n"
        f"  a kill at the end: {incidents(folder.path, 'done')[0]}"
    )
    shutil.rmtree(folder.actors)


if __name__ == "__main__":
    main()
