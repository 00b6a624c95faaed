"""The default GRPO job beside the same roles as plain Ray actors that never save or die.

    python scripts/loopback_only.py python -m benchmarks.goodput FOLDER --steps 50
    python scripts/loopback_only.py python -m benchmarks.goodput FOLDER --kills 21

A machine's speed drifts by more than the differences in question, so the two take their steps in
turn. Undisturbed, the plain job takes every step, and must have the same gradients. With kills it
takes every fifth, from raykeep's weights. In each ten steps one role is killed, at a moment that is
drawn uniformly from raykeep's own time.
"""

import argparse
import os
import random
import shutil
import signal
import statistics
import threading
import time
from pathlib import Path
from unittest.mock import patch

import ray

from benchmarks.plain_grpo import PlainJob
from raykeep.cli.driver import drive
from raykeep.cli.recipe import read_config
from raykeep.recipes.roles.clients import Rollouts
from raykeep.recipes.sample_log import SampleLog
from raykeep.store.folder import RunFolder
from raykeep.store.timings import read_saves, read_step_times
from tests.support.runs import actor_status, metrics, status

ROLES, BLOCK, WARM_UP, PLAIN_EVERY = ("policy", "reference", "rollout"), 10, 2, 5


class Turns:
    """Takes the plain job's turn just before raykeep's commit, when no save of that is running."""

    def __init__(self, config, folder, kills, seed):
        self.config, self.folder, self.job, self.version = config, folder, None, None
        self.work, self.norms, self.paused = {}, [], {}  # seconds of plain steps, and of turns
        chance = random.Random(seed)
        victims = chance.sample(ROLES * -(-kills // 3), kills)
        moments = (WARM_UP + BLOCK * (n + chance.random()) for n in range(kills))
        self.plan = {int(at): (at % 1, role) for at, role in zip(moments, victims, strict=True)}
        self.killed, self.seconds, self._began, self._owed = {}, [], time.monotonic(), 0

    def after_step(self, step):
        began = time.monotonic()
        self.seconds.append(began - self._began)
        self._owed += not self.plan or step % PLAIN_EVERY == 0
        # Not beside a recovery, which the turn would hide.
        if self._owed and not {step - 1, step} & self.plan.keys():
            self._owed -= 1
            self._plain_step(step)
        self._began = time.monotonic()
        self.paused[step] = self._began - began
        if step + 1 in self.plan:
            share, role = self.plan[step + 1]
            delay = share * statistics.median(self.seconds[1:][-5:])  # the first has the start-up
            threading.Timer(delay, self._kill, [role]).start()

    def _plain_step(self, step):
        if self.job is None:
            self.job = PlainJob(self.config, self.folder)
            self.job.resume()
        if self.plan:
            ray.get([self.job.policy.take_version.remote(self.version)])
            ray.get(self.job.rollout.take_weights.remote(self.job.policy.weights.remote()))
        began = time.monotonic()
        self.norms.append(self.job.step(step))
        self.work[step] = time.monotonic() - began

    def _kill(self, role):
        os.kill(actor_status(self.config.run_dir, role)["pid"], signal.SIGKILL)
        self.killed[len(self.seconds)] = role


def run(config, turns):
    def then_the_turn(log, rows, samples=SampleLog.add):
        samples(log, rows)
        turns.after_step(log._run.step)

    def noting(rollouts, version, load_weights=Rollouts.load_weights):
        turns.version = version
        load_weights(rollouts, version)

    with (
        patch.object(SampleLog, "add", then_the_turn),
        patch.object(Rollouts, "load_weights", noting),
    ):
        assert drive(config) == 0
    times = read_step_times(RunFolder(Path(config.run_dir)))
    return {n: b - a - turns.paused[n] for n, (a, b) in times.items() if n >= WARM_UP}


def report(folder, turns, seconds):
    work = {step: each for step, each in turns.work.items() if step in seconds}
    plain, own = statistics.mean(work.values()), statistics.mean(seconds.values())
    saves = [each for each in read_saves(folder.actor("policy").history.saves).recent if each.step]
    print(
        f"A plain step: {plain:.2f} s, over {len(work)}. raykeep's: {own:.2f} s, over "
        f"{len(seconds)}: {own / plain - 1:+.1%}, so {plain / own:.1%} is useful.\n"
        f"The policy saved after steps {[each.step for each in saves]}, in a median of "
        f"{statistics.median(each.seconds for each in saves):.1f} s."
    )
    if not turns.plan:
        saving = {n for each in saves for n in (each.step - 1, each.step)}
        for name, steps in (("all", work), ("save", saving), ("no save", work.keys() - saving)):
            more = [seconds[n] - work[n] for n in steps if n in work]
            error = statistics.stdev(more) / len(more) ** 0.5
            print(f"  {name}: {len(more)} steps, {statistics.mean(more):+.2f} s, error {error:.2f}")
        return
    disturbed, costs = {n + d for n in turns.killed for d in (0, 1)}, {role: [] for role in ROLES}
    incidents = status(folder.path)["incidents"]
    for (step, role), incident in zip(turns.killed.items(), incidents, strict=True):
        near = [s for n, s in seconds.items() if abs(n - step) <= BLOCK and n not in disturbed]
        pair = [n for n in (step, step + 1) if n == step or n not in turns.killed]
        costs[role].append(cost := sum(seconds[n] - statistics.median(near) for n in pair))
        print(f"  {step} {role} {incident['doing']}: {cost:.1f} s; {incident['phases']}")
    for name, some in {**costs, "all": [c for each in costs.values() for c in each]}.items():
        if some:
            mean = statistics.mean(some)
            print(f"{name}: {len(some)} kills, mean {mean:.1f} s, worst {max(some):.1f} s")
    print("Checks:", {each["check"] for each in incidents})


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--kills", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_intermixed_args()
    (folder := given.folder.absolute()).mkdir(parents=True)
    steps = WARM_UP + (BLOCK * given.kills + 1 if given.kills else given.steps)
    config = read_config("grpo", [*given.overrides, f"steps={steps}", f"run_dir={folder / 'run'}"])
    turns = Turns(config, folder, given.kills, given.seed)
    report(RunFolder(folder / "run"), turns, run(config, turns))
    if not given.kills:
        assert turns.norms == [row["grad_norm"] for row in metrics(folder / "run")]
    for large in ("actors", "versions", "model"):
        shutil.rmtree(folder / "run" / large)


if __name__ == "__main__":
    main()
