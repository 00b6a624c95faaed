"""What a death costs the default GRPO job, beside the usual practice of `plain_grpo`.

    python scripts/loopback_only.py python -m benchmarks.goodput FOLDER [--intervals 5 3]

Each contender runs 30 steps. All but the first, which never saves, have each role killed once,
half way through its call.
"""

import argparse
import json
import os
import shutil
import signal
import time
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

from raykeep.store.folder import RunFolder
from raykeep.store.mark import finished_steps
from tests.support.grpo import GRPO
from tests.support.runs import Job, actor_status, metrics, status

STEPS = 30
# These lie 1, 2 and 3 steps after a save of every fifth, and 0, 2 and 1 after one of every third.
KILLS = {6: "rollout", 17: "policy", 28: "reference"}


def rows(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}")]


def wait(job, condition):
    while not (value := condition()):
        assert job.process.poll() is None, job.stderr
        time.sleep(0.1)
    return value


def plain(folder, interval, calls, overrides):
    """Returns when each step first ended, and its gradient's norm."""
    folder.mkdir()
    log = folder / "events.jsonl"
    for step, role in [*(KILLS.items() if interval else ()), (None, None)]:
        with Job(folder, "-m", "benchmarks.plain_grpo", folder, interval, *overrides) as job:
            if step is not None:
                wanted = {"role": role, "step": step}.items()
                wait(job, lambda w=wanted: any(w <= row.items() for row in rows(log)))
                time.sleep(calls[role] / 2)
                os.kill([r["pids"] for r in rows(log) if "pids" in r][-1][role], signal.SIGKILL)
            job.finish(0 if step is None else 1)
    (folder / "checkpoint.pt").unlink(missing_ok=True)
    ends = {row["ended"]: row for row in reversed(rows(log)) if "ended" in row}
    return tuple([ends[step][key] for step in range(STEPS)] for key in ("time", "grad_norm"))


def kept(folder, calls, overrides):
    folder.mkdir()
    run = RunFolder(folder / "run")
    with Job(folder, *GRPO, f"run_dir={run.path}", *overrides) as job:
        for step, role in KILLS.items():
            wait(job, lambda step=step: finished_steps(run) >= step)
            wait(job, lambda role=role: actor_status(run.path, role)["doing"])
            time.sleep(calls[role] / 2)
            os.kill(actor_status(run.path, role)["pid"], signal.SIGKILL)
        job.finish()
    for each in status(run.path)["incidents"]:
        print(f"  {each['actor']} {each['doing']}: {each['phases']}; {each['done']}")
    norms = [row["grad_norm"] for row in metrics(run.path)]
    for large in ("actors", "versions", "model"):
        shutil.rmtree(run.path / large)
    return [row["ended"] for row in rows(run.step_times)], norms


def report(name, result, ideal):
    """A kill is charged with its own step and the next, beyond two undisturbed ones."""
    (ends, norms), (ideal_ends, ideal_norms) = result, ideal
    seconds = {step: ends[step] - ends[step - 1] for step in range(1, STEPS)}
    calm = mean(s for step, s in seconds.items() if step not in KILLS and step - 1 not in KILLS)
    lost = {role: seconds[step] + seconds[step + 1] - 2 * calm for step, role in KILLS.items()}
    share = (ideal_ends[-1] - ideal_ends[0]) / (ends[-1] - ends[0])
    each = ", ".join(f"{role} {value:.1f}" for role, value in lost.items())
    print(
        f"{name}: an undisturbed step {calm:.2f} s; a kill {mean(lost.values()):.1f} s ({each}); "
        f"useful {share:.1%}; {'the same' if norms == ideal_norms else 'OTHER'} gradients\n  "
        + " ".join(f"{value:.1f}" for value in seconds.values()),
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
    ideal = plain(folder / "never", 0, {}, overrides)
    report("plain, never saved or killed", ideal, ideal)
    events = rows(folder / "never/events.jsonl")
    pairs = list(pairwise(events))
    calls = {
        role: median(b["time"] - a["time"] for a, b in pairs if a.get("role") == role)
        for role in KILLS.values()
    }
    report("raykeep", kept(folder / "raykeep", calls, overrides), ideal)
    for interval in given.intervals:
        result = plain(folder / f"every-{interval}", interval, calls, overrides)
        report(f"plain, saved every {interval}", result, ideal)


if __name__ == "__main__":
    main()
