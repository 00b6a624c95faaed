"""Memory, open files and disk after 10,000 steps against 1,000, in one run of small actors.

python scripts/loopback_only.py python -m benchmarks.long_run
"""

import os
import tempfile
from pathlib import Path

import psutil
import ray

import raykeep
from raykeep.store.folder import RunFolder
from raykeep.store.nodes import read_reports
from raykeep.util import memory
from tests.support.drilled import Learner, Ledger, Sampler
from tests.support.runs import status

METRICS = "metrics.jsonl", "step-times.jsonl"


def reading(folder):
    pids = {each["name"]: each["pid"] for each in status(folder)["actors"]}
    pids |= {"driver": os.getpid(), "probe": read_reports(RunFolder(folder), 1)[0].pid}
    pids |= {p.name(): p.pid for p in psutil.Process().children() if p.name()[:3] in ("gcs", "ray")}
    found = {
        name: f"{memory.anonymous(pid) / 2**20:.1f} MiB, {psutil.Process(pid).num_fds()} open"
        for name, pid in pids.items()
    }
    logs = Path(ray._private.worker._global_node.get_logs_dir_path())
    return found | {"run folder": on_disk(folder), "Ray's logs": on_disk(logs)}


def on_disk(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name not in METRICS]
    return f"{sum(path.stat().st_size for path in files) / 2**20:.1f} MiB in {len(files)} files"


def main():
    readings = []
    with tempfile.TemporaryDirectory() as folder, raykeep.start(folder) as run:
        learner = Learner.options(name="learner").remote(Ledger.options(name="ledger").remote())
        learner.build.remote(50_000)
        sampler = Sampler.options(name="sampler").remote()
        for step in run.steps(10_000, progress=False):
            run.log(result=ray.get(learner.train.remote(sampler.sample.remote())))
            ray.get(sampler.load.remote(learner.publish.remote()))
            # So that each reading finds the same length of journal, whatever the machine's speed.
            if (step + 1) % 1_000 in (0, 980, 990):
                run.checkpoint()
            if step + 1 in (1_000, 4_000, 7_000, 10_000):
                readings.append(reading(Path(folder)))
    for name in readings[0]:
        print(f"| {name} | {' | '.join(each[name] for each in readings)} |")


if __name__ == "__main__":
    main()
