"""Saves and cold loads beside their peers, interleaved in one run.

    python -m benchmarks.checkpoint FOLDER [--gib 1.5] [--rounds 5] [--device cuda]

It needs memory for twice the state, and disk for twice the state.
"""

import argparse
import random
import shutil
import statistics
import tempfile
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

from benchmarks.arguments import made_folder
from benchmarks.checkpoint_ways import LOADS, SAVES, State, export, make_state
from benchmarks.measuring import Cost, evict, measure


def one_round(state: State, folder: Path, seed: int) -> dict[tuple[str, str], Cost]:
    costs = {}
    for name in random.Random(seed).sample(list(SAVES), len(SAVES)):
        path = folder / "checkpoint"
        costs["save", name] = measure(partial(SAVES[name], state, path))
        if name in LOADS:
            evict(path)
            expected = state["layer71"].clone()
            state["layer71"].zero_()
            costs["load", name] = measure(partial(LOADS[name], state, path))
            assert state["layer71"].equal(expected), name
        if name == "raykeep":
            costs["export", name] = measure(partial(export, path))
        shutil.rmtree(path)
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=made_folder, help="on the disk to measure")
    parser.add_argument("--gib", type=float, default=1.5)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")

    costs = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        one_round(make_state(1 << 24, arguments.device), Path(folder), 0)  # imports and warm-up
        state = make_state(int(arguments.gib * 2**30), arguments.device)
        for seed in range(arguments.rounds):
            for key, cost in one_round(state, Path(folder), seed).items():
                costs[key].append(cost)

    print(
        f"| {arguments.gib} GiB | Median s | Range s | Most extra memory, MiB |\n|---|---|---|---|"
    )
    for action, names in (("save", SAVES), ("load", LOADS), ("export", ["raykeep"])):
        for name in names:
            seconds, memory = zip(*costs[action, name], strict=True)
            print(
                f"| {action}: {name} | {statistics.median(seconds):.2f} "
                f"| {min(seconds):.2f} to {max(seconds):.2f} | {max(memory):.0f} |"
            )


if __name__ == "__main__":
    main()
