"""`raykeep explain` on a short log and on logs of 1 GiB, beside `grep` on the same files.

python -m benchmarks.explain FOLDER
"""

import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.arguments import made_folder

_GIB, _BLOCK = 1 << 30, 4 << 20
_DEATH = b"\n[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 4.64 GiB.\n"
_WORDS = [
    "the",
    "a",
    "sum",
    "of",
    "time",
    "memory",
    "error",
    "signal",
    "killed",
    "node",
    "exit",
    "is",
    "not",
    "what",
    "and",
    "so",
    "we",
    "get",
]


def block(line: Callable[[int], str]) -> bytes:
    lines, size = [], 0
    while size < _BLOCK:
        lines.append(line(len(lines)))
        size += len(lines[-1])
    return "".join(lines).encode()


def prose(_: int) -> str:
    return f"(Rollout pid=7) sample: {' '.join(random.choices(_WORDS, k=16))}\n"


KINDS: dict[str, Callable[[int], str]] = {
    "training lines": lambda n: f"2026-03-04 11:20:41 INFO step {n} loss {random.random():.4f}\n",
    "model output full of alarming words": prose,
    "a warning on every line": lambda n: f"[rank{n % 8}] RuntimeError: timed out, retrying {n}\n",
    "one line": lambda _: "abcdefgh " * 100,
    "lines of one letter": lambda _: "x\n",
}


def measure(*command: str) -> tuple[float, float, bytes]:
    """Seconds, peak MiB and output."""
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    assert process.stdout is not None
    output = process.stdout.read()
    peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1024
    return time.perf_counter() - started, peak, output


def main(folder: Path) -> None:
    random.seed(0)
    path = folder / "explain-benchmark.log"
    try:
        for kind, line in {"a short log": None, **KINDS}.items():
            with path.open("wb") as file:
                data = block(line) if line else b""
                file.writelines([data] * (_GIB // _BLOCK) + [_DEATH])
            seconds, peak, output = measure(
                sys.executable, "-m", "raykeep", "explain", str(path), "--json"
            )
            grep = measure("grep", "-ci", "out of memory", str(path))
            cells = f"{seconds:.2f} | {peak:.0f} | {grep[0]:.2f} | {grep[1]:.0f}"
            print(f"| {kind} | {cells} | {json.loads(output)['cause']} |", flush=True)
    finally:
        path.unlink(missing_ok=True)


if __name__ == "__main__":
    main(made_folder(sys.argv[1]))
