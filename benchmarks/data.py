"""The driver's memory for a large file, beside a list of its rows as Python objects.

    python scripts/loopback_only.py python -m benchmarks.data FOLDER [--rows 2000000]

The rows have the shape and about the size of DAPO-Math-17k's. The driver is a real one, which takes
two steps with a tiny model.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pyarrow.parquet

from tests.support.runs import status
from tests.support.tiny_model import tiny_overrides, write_tiny_model

TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
AS_OBJECTS = """
import sys, pyarrow.parquet
rows = pyarrow.parquet.read_table(sys.argv[1]).to_pylist()
"""


def write(path, count, prompts):
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlu", k=draw.randint(2, 9))) for _ in range(20_000)]

    def row(n):
        text = " ".join(random.Random(n % prompts).choices(words, k=75))
        return {
            "data_source": "made",
            "prompt": [{"role": "user", "content": text}],
            "ability": "MATH",
            "reward_model": {"ground_truth": str(n % prompts), "style": "rule"},
            "extra_info": {"index": f"{draw.getrandbits(128):032x}"},
        }

    if path.suffix == ".jsonl":
        with path.open("w") as file:
            file.writelines(json.dumps(row(n)) + "\n" for n in range(count))
        return
    parts = (range(at, min(at + 50_000, count)) for at in range(0, count, 50_000))
    table = pyarrow.concat_tables(pyarrow.Table.from_pylist([*map(row, each)]) for each in parts)
    pyarrow.parquet.write_table(table, path)


def peak(pid):
    """Resident memory at its highest so far, in MiB, or 0 if the process has gone."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return 0
    return next((int(line.split()[1]) >> 10 for line in lines if line.startswith("VmHWM")), 0)


def watch(command, pid_of, has_begun=lambda: False):
    began, most, seconds = time.monotonic(), 0, None
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        most = max(most, peak(pid_of(process)))
        seconds = seconds or (time.monotonic() - began if has_begun() else None)
        time.sleep(0.25)
    assert process.returncode == 0
    return most, seconds or time.monotonic() - began


def train(folder, path):
    run = folder / f"run-{path.name}"
    keys = *tiny_overrides(folder / "model"), f"run_dir={run}", f"data.path={path}", "steps=2"
    keys += "data.answer=reward_model.ground_truth", "reward.functions=[exact_match]"
    command = sys.executable, "-m", "raykeep.run", "grpo", *keys
    return watch(command, lambda _: status(run).get("driver_pid"), lambda: status(run)["step"])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=2_000_000)
    arguments = parser.parse_args()
    folder, count = arguments.folder, arguments.rows
    write_tiny_model(folder / "model", template=TEMPLATE)
    cases = ("small.parquet", 100, 100), ("repeats.parquet", count, count // 100)
    for name, rows, prompts in (*cases, ("distinct.jsonl", count, count)):
        write(path := folder / name, rows, prompts)
        size, (most, seconds) = path.stat().st_size >> 20, train(folder, path)
        print(f"{name}: {rows} rows, {size} MiB; the driver {most} MiB; a step by {seconds:.0f} s")
    command = sys.executable, "-c", AS_OBJECTS, folder / "repeats.parquet"
    most, seconds = watch(command, lambda process: process.pid)
    print(f"repeats.parquet as Python objects: {most} MiB, {seconds:.0f} s")


if __name__ == "__main__":
    main()
