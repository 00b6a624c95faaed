"""Rank 0's host memory for a Hugging Face folder from ZeRO and FSDP1, beside gathering the model.

python scripts/loopback_only.py .venv-verl-cpu/bin/python -m benchmarks.sharded_export FOLDER
"""

import shutil
import sys
from pathlib import Path

import ray
import safetensors.torch
import torch.distributed as dist

import raykeep
from benchmarks.measuring import measure
from tests.support.flat_sharded import Fsdp1, Zero, llama

WAYS = {f"ZeRO-{stage}": (Zero, {"stage": stage}) for stage in (1, 2, 3)} | {"FSDP1": (Fsdp1, {})}


class Rank(raykeep.KeptActor):
    transient = ("trainer",)

    def __init__(self, cls, options):
        self.trainer = cls(llama(width=1024, layers=12), **options)

    @raykeep.readonly
    def export(self, path):
        return measure(lambda: raykeep.checkpoint.export(self.trainer.engine, path))

    @raykeep.readonly
    def gather(self, path):
        def save():
            weights = self.trainer.gathered()
            if dist.get_rank() == 0:
                safetensors.torch.save_file(weights, path)

        return measure(save)


def main(folder):
    with raykeep.start(folder / "run"):
        for name, way in WAYS.items():
            group = Rank.group(2, *way)
            for how in ("export", "gather"):
                paths = [folder / "out" / f"{how}{n}" for n in range(3)]
                paths[0].parent.mkdir()
                costs = [ray.get(getattr(group, how).remote(each))[0] for each in paths]
                print(name, how, *(f"{c.memory:.0f} MiB in {c.seconds:.1f} s;" for c in costs))
                shutil.rmtree(folder / "out")
            ray.kill(group[0])


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
