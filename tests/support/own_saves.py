"""Compares a trainer's staged save with its own, on two ranks under torchrun."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import psutil
import safetensors
import torch

from tests.support.states import assert_same

ROOT = Path(__file__).parents[2]
BUDGET = "1MiB"  # far below the size of the tests' models
WEIGHTS = 12_000_000  # about as many as `write_model` makes


def write_model(folder):
    """A Llama with a tied head and a tokenizer. No layer is a large part of it."""
    import transformers

    from tests.support.tiny_model import write_tiny_model

    config = transformers.AutoConfig.from_pretrained(write_tiny_model(folder))
    sizes = {"hidden_size": 256, "intermediate_size": 1201, "num_hidden_layers": 12}
    config.update(sizes | {"vocab_size": 1001})
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def on_two_ranks(module, *words, **variables):
    """Run a module of the tests, which asserts what it finds."""
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    command = [sys.executable, *launcher, "--nproc-per-node=2", "-m", module, *map(str, words)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"} | variables
    environment["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed memory leaves the process
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=280)


def as_read(path):
    if path.suffix == ".safetensors":
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() and sorted(file.metadata().items())
            return metadata, {key: file.get_tensor(key) for key in sorted(file.keys())}
    if path.name == "training_args.bin":
        return type(torch.load(path, weights_only=False)).__name__
    if path.name.endswith("_states.pt"):  # DeepSpeed's, with objects that have no equality
        return sorted(torch.load(path, weights_only=False))
    if path.suffix in (".bin", ".pt", ".pth"):
        return torch.load(path, weights_only=False)
    return json.loads(path.read_bytes()) if path.suffix == ".json" else path.read_bytes()


def files_in(folder):
    return sorted(str(each.relative_to(folder)) for each in folder.rglob("*"))


def assert_same_files(staged, own):
    assert files_in(staged) == files_in(own) != [], (files_in(staged), files_in(own))
    for name in files_in(own):
        if (own / name).is_file():
            assert_same(as_read(staged / name), as_read(own / name), f"{staged / name}")


@contextmanager
def memory_growth():
    """Yield a list whose one number is, at the end, the most that resident memory has grown."""
    process, done, most = psutil.Process(), threading.Event(), [0]
    start = process.memory_info().rss

    def watch():
        while not done.wait(0.002):
            most[0] = max(most[0], process.memory_info().rss - start)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield most
    finally:
        done.set()
        thread.join()
