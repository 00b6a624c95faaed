"""Measures what keeping the script's variables adds to a step's end, in processor time.

python -m benchmarks.variables FOLDER
"""

import argparse
import random
import statistics
import time

import numpy
import ray
import torch

import raykeep
from benchmarks.arguments import made_folder
from raykeep.driver.variables.keeper import VariableKeeper

STEPS, LONG = 300, 100_000


def nothing(run):
    for step in run.steps(STEPS, progress=False):
        run.log(x=step)


def numbers_and_iterators(run):
    best, noise, data = 0.0, random.Random(0), (n for n in range(STEPS))
    for _ in run.steps(STEPS, progress=False):
        best = max(best, next(data) + noise.random())


def a_list_of_floats(run, make=random.random):
    losses = []
    for step in run.steps(STEPS, progress=False):
        losses += [make() for _ in range(1 if step else LONG)]
        run.log(x=sum(losses[-10:]))


def a_list_of_tensors(run):
    a_list_of_floats(run, lambda: torch.rand(()))


def unchanged_data(run):
    rows, table = [{"prompt": str(n), "ids": [n]} for n in range(10 * LONG)], numpy.ones(1 << 25)
    for step in run.steps(STEPS, progress=False):
        run.log(x=len(rows[step]) + table[step])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=made_folder)
    folder, seconds, end_step = parser.parse_args().folder, [], VariableKeeper.end_step

    def timed(*arguments, **options):
        began = time.thread_time()
        stored = end_step(*arguments, **options)
        seconds.append(time.thread_time() - began)
        return stored

    VariableKeeper.end_step = timed
    ray.init(num_cpus=1, include_dashboard=False)
    scripts = nothing, numbers_and_iterators, a_list_of_floats, a_list_of_tensors, unchanged_data
    for script in scripts:
        seconds.clear()
        with raykeep.start(folder / script.__name__) as run:
            script(run)
        print(
            f"{script.__name__}: median {statistics.median(seconds[STEPS // 2 :]) * 1e3:.2f} ms, "
            f"in all {sum(seconds):.2f} s, mark {(run.path / 'mark').stat().st_size >> 10} KiB"
        )


if __name__ == "__main__":
    main()
