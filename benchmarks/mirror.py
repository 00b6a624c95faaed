"""What a mirror on a real S3 server adds to a step, and the memory of its uploads.

    python scripts/loopback_only.py python -m benchmarks.mirror FOLDER

The step keeps every core busy and changes all of the state, and the server is on this machine. As
its speed drifts, each upload is held against the steps before and after it in which there is none.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import ray
import torch

import raykeep
from benchmarks.arguments import made_folder
from tests.support.seaweedfs import SeaweedFS

_STEPS = 5  # from one snapshot to the next
_IDLE = 0.03  # CPU seconds of the uploader in those, when it only waits


class Trainer(raykeep.KeptActor):
    transient = ("matrix",)

    def __init__(self, mib: int) -> None:
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        self.state, self.matrix = torch.rand(mib << 18), torch.rand(1024, 1024)

    def train(self, products: int) -> None:
        for _ in range(products):
            self.matrix @ self.matrix
        self.state += 1e-3


class Period(NamedTuple):
    seconds: float
    uploader: float  # of CPU time
    server: float


def mib_of(process: psutil.Process, field: str) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


def train(folder: Path, arguments: argparse.Namespace) -> tuple[list[Period], float, float]:
    """Return the periods, and the uploader's peak memory before any upload and in all."""
    with SeaweedFS(folder / "s3") as server:
        os.environ.update(server.environment)
        kept = raykeep.Snapshots(every=_STEPS, keep=1)
        mirror = folder / "mirror" if arguments.no_server else "s3://bucket/run"
        with raykeep.start(folder / "run", snapshots=kept, mirror=mirror) as run:
            trainer, steps = Trainer.remote(arguments.mib), run.steps(1 << 30, progress=False)
            time.sleep(5)
            children = psutil.Process().children()
            (uploader,) = (each for each in children if "raykeep.mirror.process" in each.cmdline())
            idle, watched = (
                mib_of(uploader, "VmHWM"),
                (uploader, psutil.Process(server.process.pid)),
            )
            readings, end = [], time.monotonic() + 60 * arguments.minutes
            for step in steps:
                if step % _STEPS == 0:
                    readings.append([time.monotonic(), *(sum(p.cpu_times()[:2]) for p in watched)])
                if time.monotonic() > end:
                    break
                ray.get(trainer.train.remote(arguments.products))
            peak = mib_of(uploader, "VmHWM")
    pairs = itertools.pairwise(readings[1:])
    return [Period(*(b - a for a, b in zip(*pair, strict=True))) for pair in pairs], idle, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=made_folder)
    parser.add_argument("--mib", type=int, default=256, help="of state")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--products", type=int, default=60, help="of matrices, in a step")
    parser.add_argument("--no-server", action="store_true", help="mirror to a folder instead")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        periods, idle, peak = train(Path(scratch).resolve(), arguments)
    groups = [(busy, [*g]) for busy, g in itertools.groupby(periods, lambda p: p.uploader > _IDLE)]
    added, cycles = [], []
    for (_, before), (is_busy, during), (_, after) in zip(
        groups, groups[1:], groups[2:], strict=False
    ):
        if is_busy:
            plain = statistics.fmean(each.seconds for each in (*before, *after))
            added.append(sum(each.seconds - plain for each in during))
            cycles += [*during, *after]
    seconds, uploader, server = map(sum, zip(*cycles, strict=True))
    count, without = len(added), seconds - sum(added)
    error = statistics.stdev(added) * count**0.5
    print(f"{count} uploads of {arguments.mib} MiB, one in {seconds / count:.0f} s")
    print(f"A step takes {without / len(cycles) / _STEPS:.3f} s without an upload")
    print(f"Added, with the server's work: {sum(added) / without:.1%} ± {error / without:.1%}")
    print(f"CPU seconds an upload: {uploader / count:.2f} raykeep, {server / count:.2f} the server")
    print(f"If each of raykeep's held the step up: {uploader / without:.1%}")
    print(f"The uploader's peak memory: {peak:.0f} MiB, of which {idle:.0f} before any upload")


if __name__ == "__main__":
    main()
