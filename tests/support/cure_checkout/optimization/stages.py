"""What the stage scripts share: their flag, CURE's names for its files, and the tests' points."""

import argparse
import hashlib
from pathlib import Path

import optimization_config
import safetensors
from cpu_hooks import point

parser = argparse.ArgumentParser()
parser.add_argument("--pretrained_model")
parser.add_argument("--dataset", default=optimization_config.train_dataset)
flags = parser.parse_known_args()[0]
NAME = f"{flags.pretrained_model.replace('/', '.')}-{flags.dataset}"
SAMPLES = Path(f"temp_data/outputs-rl-{NAME}.json")


def hash_of_weights():
    tensors = safetensors.deserialize(
        Path(flags.pretrained_model, "model.safetensors").read_bytes()
    )
    return hashlib.sha256(b"".join(each["data"] for _, each in sorted(tensors))).hexdigest()[:8]


def report(kind, line, then):
    """Append to the file of results, and pass a point."""
    Path("results").mkdir(exist_ok=True)
    with open(f"results/results-{kind}-{NAME}.txt", "a") as file:
        print(line, file=file)
    point(then)
