"""The environment in which a DeepSpeed trainer runs on CPUs, through `tests/support/on_cpu`."""

import os
from pathlib import Path

ON_CPU = Path(__file__).parent / "on_cpu"


def environment(marks, *, folders=(), plugins=(), kill=(), hold=(), fork=()):
    """`plugins` are modules in those further `folders`. `cpu_hooks.point` explains the points."""
    marks.mkdir(parents=True, exist_ok=True)
    path = [ON_CPU, *folders, os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": ":".join(map(str, filter(None, path))),
        "ON_CPU_PLUGINS": " ".join(plugins),
        "ON_CPU_MARKS": str(marks),
        "ON_CPU_KILL": ",".join(kill),
        "ON_CPU_HOLD": ",".join(hold),
        "ON_CPU_FORK": " ".join(fork),
        "DS_ACCELERATOR": "cpu",
        "PYTHONWARNINGS": "ignore",
        "TORCHDYNAMO_DISABLE": "1",
        "TQDM_DISABLE": "1",
        "OMP_NUM_THREADS": "1",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_worker_niceness": "0",
        # For a busy machine.
        "RAY_raylet_start_wait_time_s": "180",
        "RAY_worker_register_timeout_seconds": "300",
    }


def passes(marks, point):
    """How often the job has passed that point."""
    path = marks / point
    return len(path.read_text().splitlines()) if path.exists() else 0
