"""What a death costs the default GRPO job in the usual practice of `plain_grpo`.

    python scripts/loopback_only.py python -m benchmarks.restarts FOLDER [--interval 3]

It runs 30 steps, and has each role killed once, part way through its call. It is held against its
own steps less their saves.
"""

import argparse
import json
import os
import signal
import time
from pathlib import Path
from statistics import mean

from tests.support.runs import Job

PLAIN = "-m", "benchmarks.plain_grpo"
STEPS = 30
# These lie 0, 2 and 1 steps after a save of every third.
KILLS = {"rollout": 6, "policy": 17, "reference": 28}
HALF_A_CALL = {"rollout": 1.1, "policy": 1.4, "reference": 0.35}  # seconds, on two cores


def rows(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}")]


def wait(job, condition):
    while not condition():
        assert job.process.poll() is None, job.stderr
        time.sleep(0.1)


def plain_steps(log):
    """The seconds of each step's last try, without any save."""
    began = {row["step"]: row["time"] for row in rows(log) if row.get("role") == "rollout"}
    trained = {row["trained"]: row for row in rows(log) if "trained" in row}
    return [trained[step]["time"] - began[step] for step in range(STEPS)]


def baseline(folder, interval, overrides):
    folder.mkdir(parents=True)
    log = folder / "events.jsonl"
    for role, step in [*KILLS.items(), (None, None)]:
        with Job(folder, *PLAIN, folder, interval, *overrides) as job:
            if role is not None:
                wanted = {"role": role, "step": step}.items()
                wait(job, lambda w=wanted: any(w <= row.items() for row in rows(log)))
                time.sleep(HALF_A_CALL[role])
                os.kill([r["pids"] for r in rows(log) if "pids" in r][-1][role], signal.SIGKILL)
            job.finish(0 if role is None else 1)
    (folder / "checkpoint.pt").unlink()
    ends = {row["ended"]: row["time"] for row in reversed(rows(log)) if "ended" in row}
    trained = {row["trained"]: row["time"] for row in reversed(rows(log)) if "trained" in row}
    work = plain_steps(log)
    seconds = [0.0, *(ends[step] - ends[step - 1] for step in range(1, STEPS))]
    undisturbed = [work[step] + ends[step] - trained[step] for step in range(STEPS)]
    lost = {role: seconds[step] - undisturbed[step] for role, step in KILLS.items()}
    report(f"saved every {interval}", sum(undisturbed[1:]) / sum(work[1:]), lost, work, seconds)


def report(name, ratio, lost, work, seconds):
    each = ", ".join(f"{role} {value:.1f}" for role, value in lost.items())
    print(
        f"{name}: undisturbed {ratio - 1:+.1%} on a plain step of {mean(work[1:]):.2f} s; a kill "
        f"{mean(lost.values()):.1f} s ({each}); useful {sum(work[1:]) / sum(seconds[1:]):.1%}\n  "
        + " ".join(f"{a:.1f}/{b:.1f}" for a, b in zip(seconds[1:], work[1:], strict=True)),
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--interval", type=int, default=3)
    given = parser.parse_args()
    baseline(given.folder.absolute(), given.interval, [*given.overrides, f"steps={STEPS}"])


if __name__ == "__main__":
    main()
