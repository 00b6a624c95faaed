"""A step's new weights, from the optimizer to an engine: as a version, and as a whole file.

    python -m benchmarks.publish FOLDER [--steps 66] [--learning-rate 1e-6]

The pretrained model takes real AdamW steps on a policy-gradient loss. The default number covers one
whole chain of patches, so the means include the version that is written in full. Each way is timed
with its files left in the page cache, and with them flushed, as a reader on another node needs.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import safetensors.torch
import torch
import transformers

from benchmarks.arguments import made_folder
from raykeep.checkpoint.joint import RankPart
from raykeep.checkpoint.tree import Flattened
from raykeep.distributed.coordinator import Coordinator
from raykeep.store.lease import Lease
from raykeep.util import disk
from raykeep.weights.sender import FolderSender
from raykeep.weights.versions import Version

BUDGET = 64 << 20


def bytes_written():
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


def update(model, optimizer):
    tokens = torch.randint(model.config.vocab_size, (4, 12))
    logprobs = model(tokens[:, :-1]).logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])
    (torch.randn(4, 1, 1) * logprobs).mean().backward()
    optimizer.step()
    optimizer.zero_grad()


class AsVersions:
    def __init__(self, folder, durable):
        (folder / "lease").mkdir(parents=True)
        self.folder = folder
        self.sender = FolderSender(
            folder, folder / "retired", BUDGET, Lease(folder / "lease"), durable=False
        )
        self.durable = durable

    def write(self, step, weights):
        flat = Flattened(weights, dtype="bfloat16")
        part = RankPart(flat.sources, {}, flat.layout())
        self.sender.send(str(step), str(step - 1) if step else None, part, Coordinator(), {})
        for path in (self.folder / str(step)).iterdir() if self.durable else ():
            disk.sync(path)

    def load(self, step, engine):
        Version(str(step), str(self.folder), BUDGET).load(engine)

    def remove(self, step):
        disk.remove_tree(self.folder / str(step))


class AsFiles:
    def __init__(self, folder, durable):
        folder.mkdir()
        self.folder, self.durable = folder, durable

    def write(self, step, weights):
        cast = {name: each.bfloat16() for name, each in weights.items()}
        safetensors.torch.save_file(cast, self.folder / f"{step}.st")
        if self.durable:
            disk.sync(self.folder / f"{step}.st")

    def load(self, step, engine):
        for name, each in safetensors.torch.load_file(self.folder / f"{step}.st").items():
            engine[name].copy_(each)

    def remove(self, step):
        (self.folder / f"{step}.st").unlink(missing_ok=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=made_folder)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=66)
    parser.add_argument("--learning-rate", type=float, default=1e-6)
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    torch.manual_seed(0)
    torch.set_default_device(given.device)
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    model.to(given.device)
    optimizer = torch.optim.AdamW(model.parameters(), given.learning_rate, fused=True)
    weights = {name: each.detach() for name, each in model.named_parameters()}
    size, rows = sum(2 * each.numel() for each in weights.values()), defaultdict(list)
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        ways = {
            name + ", flushed" * durable: way(Path(folder, f"{name}-{durable}"), durable)
            for name, way in (("raykeep", AsVersions), ("safetensors", AsFiles))
            for durable in (False, True)
        }
        engines = {way: {n: w.bfloat16() for n, w in weights.items()} for way in ways}
        for step in range(given.steps):
            update(model, optimizer)
            for name in sorted(ways, reverse=step % 2):
                before, began = bytes_written(), time.perf_counter()
                ways[name].write(step, weights)
                written = time.perf_counter()
                ways[name].load(step, engines[name])
                times = written - began, time.perf_counter() - written
                rows[name].append((*times, (bytes_written() - before) / size))
                ways[name].remove(step - 1)
            assert all(engines["raykeep"][n].equal(w) for n, w in engines["safetensors"].items())
            if step == given.steps - 2:
                began = time.perf_counter()
                ways["raykeep"].load(step, {n: w.bfloat16().zero_() for n, w in weights.items()})
                print(f"A new reader, at step {step}: {time.perf_counter() - began:.3f} s")
    for name, its in rows.items():
        write, load, share = (statistics.mean(each) for each in zip(*its[1:], strict=True))
        median = statistics.median(row[2] for row in its[1:])
        print(
            f"{name}: write {write:.3f} s, load {load:.3f} s, in all {write + load:.3f} s; "
            f"{share:.2%} of the bfloat16 bytes (median {median:.2%})\n  "
            + " ".join(f"{row[0] + row[1]:.2f}" for row in its[1:])
        )


if __name__ == "__main__":
    main()
