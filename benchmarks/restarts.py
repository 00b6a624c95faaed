"""What a death costs the default GRPO job, beside the usual practice of `plain_grpo`.

    python scripts/loopback_only.py python -m benchmarks.goodput FOLDER [--intervals 5 3]

Each contender runs 30 steps, and has each role killed once, part way through its call. A machine's
speed drifts by more than the differences in question. So raykeep takes its steps in turn with plain
actors that are never saved or killed, and the baseline is held against its own steps
less their saves.
"""

import argparse
import json
import math
import os
import shutil
import signal
import time
from pathlib import Path
from statistics import mean

from raykeep.store.folder import RunFolder
from raykeep.store.mark import finished_steps
from raykeep.store.timings import read_saves
from tests.support.runs import Job, actor_status, metrics, status

PLAIN = "-m", "benchmarks.plain_grpo"
STEPS = 30
# These lie 1, 2 and 3 steps after a save of every fifth, and 0, 2 and 1 after one of every third.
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
    """The seconds of each step's last try, without any save; and its gradient's norm."""
    began = {row["step"]: row["time"] for row in rows(log) if row.get("role") == "rollout"}
    trained = {row["trained"]: row for row in rows(log) if "trained" in row}
    work = [trained[step]["time"] - began[step] for step in range(STEPS)]
    return work, [trained[step]["grad_norm"] for step in range(STEPS)]


def baseline(folder, interval, overrides):
    folder.mkdir()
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
    work, norms = plain_steps(log)
    seconds = [0.0, *(ends[step] - ends[step - 1] for step in range(1, STEPS))]
    undisturbed = [work[step] + ends[step] - trained[step] for step in range(STEPS)]
    lost = {role: seconds[step] - undisturbed[step] for role, step in KILLS.items()}
    report(f"saved every {interval}", sum(undisturbed[1:]) / sum(work[1:]), lost, work, seconds)
    return norms


def kept(folder, overrides):
    folder.mkdir()
    run, kills = RunFolder(folder / "run"), {}

    def is_due(role):
        """The policy dies with the average number of steps to replay, rounded up."""
        step = finished_steps(run)
        if role != "policy" or step < 14:
            return step >= KILLS[role]
        saved = [each.step for each in read_saves(run.actor(role).history.saves).recent]
        interval = (saved[-1] - saved[0]) / (len(saved) - 1)
        return step - saved[-1] == math.ceil((interval - 1) / 2)

    with Job(folder, *PLAIN, folder, "in-turns", f"run_dir={run.path}", *overrides) as job:
        for role in KILLS:
            wait(job, lambda role=role: is_due(role))
            wait(job, lambda role=role: actor_status(run.path, role)["doing"])
            time.sleep(HALF_A_CALL[role])
            os.kill(actor_status(run.path, role)["pid"], signal.SIGKILL)
            kills[role] = finished_steps(run)
        job.finish()
    work, norms = plain_steps(folder / "events.jsonl")
    seconds = [row["ended"] - row["began"] - work[row["step"]] for row in rows(run.step_times)]
    calm = [step for step in range(1, STEPS) if step not in kills.values()]
    ratio = sum(seconds[step] for step in calm) / sum(work[step] for step in calm)
    lost = {role: seconds[step] - ratio * work[step] for role, step in kills.items()}
    report("raykeep", ratio, lost, work, seconds)
    for each in status(run.path)["incidents"]:
        print(f"  {each['actor']} {each['doing']}: {each['phases']}; {each['done']}")
    assert norms == [row["grad_norm"] for row in metrics(run.path)], "the gradients differ"
    for large in ("actors", "versions", "model"):
        shutil.rmtree(run.path / large)
    return norms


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
    parser.add_argument("--intervals", type=int, nargs="*", default=[5, 3])
    given = parser.parse_args()
    folder, overrides = given.folder.absolute(), [*given.overrides, f"steps={STEPS}"]
    folder.mkdir(parents=True)
    norms = kept(folder / "raykeep", overrides)
    for interval in given.intervals:
        assert baseline(folder / f"every-{interval}", interval, overrides) == norms


if __name__ == "__main__":
    main()
