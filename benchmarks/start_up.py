"""A rank's peak host memory while it builds the policy, beside `from_pretrained` and then FSDP.

    python scripts/loopback_only.py python -m benchmarks.start_up FOLDER [--ranks 4] [--model NAME]

The peak is the kernel's own, of resident memory with mapped files, above what a rank has once it
has built and sharded a one-layer model without weights, and so has imported everything.
"""

import argparse
import tempfile
from pathlib import Path

import ray
import torch
import transformers

import raykeep
from benchmarks.arguments import made_folder
from benchmarks.measuring import measure
from raykeep.recipes.models import sharding
from raykeep.recipes.models.building import build
from raykeep.recipes.models.pretrained import Pretrained

CPU = torch.device("cpu")


def sharded(pretrained):
    (built := build(pretrained, CPU, torch.float32)).read_weights()
    return built.model


def whole_first(pretrained):
    sharding.shard(model := pretrained.model(), CPU, bf16=False)
    return model


class Rank(raykeep.KeptActor):
    @raykeep.readonly
    def start(self, way, pretrained):
        config = transformers.AutoConfig.from_pretrained(pretrained.folder, num_hidden_layers=1)
        with torch.device("meta"):
            sharding.shard(transformers.AutoModelForCausalLM.from_config(config), CPU, bf16=False)
        models = []
        cost = measure(lambda: models.append(way(pretrained)))
        shard = sum(each.to_local().nbytes for each in models[0].parameters()) / (1 << 20)
        return *cost, shard


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=made_folder)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    given = parser.parse_args()
    pretrained = Pretrained.find(given.model)
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        for way in (sharded, whole_first):
            with raykeep.start(Path(folder, way.__name__)):
                found = ray.get(Rank.group(given.ranks).start.remote(way, pretrained))
            seconds, peak, shard = map(max, zip(*found, strict=True))
            print(f"{way.__name__}: {peak:.0f} MiB for a shard of {shard:.0f} MiB, {seconds:.1f} s")


if __name__ == "__main__":
    main()
