"""The default GRPO job beside the same roles as plain Ray actors that never save or die.

    python scripts/loopback_only.py python -m benchmarks.goodput FOLDER --steps 36
    ... FOLDER --kills 6                                    the useful time, a kill in ten steps
    ... FOLDER --kills 20 --every 3 --roles policy --alone  a kill's cost, with no plain job

A machine's speed drifts by more than the differences in question, so the two jobs take the same
steps in turn, and must have the same gradients. A turn would hide a recovery or a save that ran
beside it. So the plain job catches up only after a recovery, and a save is waited for at raykeep's
expense. A kill costs its step and the next, less two of the undisturbed steps nearby.
"""

import argparse
import os
import random
import re
import shutil
import signal
import threading
import time
from bisect import bisect
from collections import Counter
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from unittest.mock import patch

from benchmarks import timed_roles
from benchmarks.estimates import excess_of, mean_of, ratio_of
from benchmarks.plain_grpo import PlainJob
from raykeep.cli.driver import drive
from raykeep.cli.recipe import read_config
from raykeep.recipes.roles import clients
from raykeep.recipes.sample_log import SampleLog
from raykeep.store.folder import RunFolder
from raykeep.store.pulse import SAVING, read_pulse
from raykeep.store.timings import read_saves
from tests.support.runs import actor_status, metrics, status

WARM_UP = 4  # steps, in which the versions, the copies and the heap get their pages
NEARBY = 8  # steps
ROLES = {"Policy": timed_roles.Policy, "Reference": timed_roles.Reference}
ROLES |= {"Rollout": timed_roles.Rollout}
# The parts of a step, by the event that ends each.
PARTS = {
    "before generate": "the commit, and the first call's way",
    "generate": "generate",
    "before logprobs": "from there to the reference",
    "logprobs": "logprobs",
    "before train": "from there to the policy",
    "train": "train",
    "published": "publish",
    "trained": "from there to the reply, with the copy",
    "loaded": "load, or the plain job's hand-over",
    "ended": "the wait for a save",
}
WORK = "generate", "logprobs", "train"


def plan_of(kills, every, roles, seed):
    """Each kill's step, with its share of that step and its victim. A block has its whole cost."""
    chance = random.Random(seed)
    victims = chance.sample((roles * kills)[:kills], kills)
    shares = chance.sample([(n + chance.random()) / kills for n in range(kills)], kills)
    steps = (WARM_UP + every * n + chance.randrange(every - 2) for n in range(kills))
    return dict(zip(steps, zip(shares, victims, strict=True), strict=True))


class Turns:
    """Gives the plain job its turns just before raykeep's commit, and kills as planned."""

    def __init__(self, config, folder, plan, *, alone):
        self.config, self.folder, self.plan, self.alone = config, folder, plan, alone
        self.disturbed = {step + later for step in plan for later in (0, 1)}
        self.kept, self.plain, self.norms = [], [], []  # when each step began and ended
        self._job, self._began = None, time.monotonic()

    def after_step(self):
        step = len(self.kept)
        has_a_turn = not self.alone and step not in self.plan
        self.kept.append((self._began, self._once_saved() if has_a_turn else time.monotonic()))
        while has_a_turn and len(self.plain) <= step:
            self._plain_step()
        if step + 1 in self.plan:
            share, role = self.plan[step + 1]
            calm = [b - a for n, (a, b) in enumerate(self.kept) if n and n not in self.disturbed]
            pid = actor_status(self.config.run_dir, role)["pid"]
            threading.Timer(share * median(calm[-3:]), os.kill, [pid, signal.SIGKILL]).start()
        self._began = time.monotonic()

    def _once_saved(self):
        """Wait until no save is running, and return the time since which that is so."""
        since, run = time.monotonic(), RunFolder(Path(self.config.run_dir))
        now = status(run.path)
        pulses = [run.watch(now["launch"]).pulse(e["name"], e["worker_id"]) for e in now["actors"]]
        assert all(each.exists() for each in pulses)
        while any(read_pulse(each).doing == SAVING for each in pulses):
            time.sleep(0.005)
            since = time.monotonic()
        return since

    def _plain_step(self):
        if self._job is None:
            self._job = PlainJob(self.config, self.folder, ROLES.values(), timed_roles.note)
            self._job.resume()
        began = time.monotonic()
        self.norms.append(self._job.step(len(self.plain)))
        timed_roles.note("loaded")
        self.plain.append((began, time.monotonic()))


def run(config, turns):
    def followed_by(cls, name, action):
        def method(*arguments, original=getattr(cls, name), **options):  # noqa: B008
            result = original(*arguments, **options)
            action()
            return result

        return patch.object(cls, name, method)

    with ExitStack() as stack:
        for each in [
            patch.multiple(clients, **ROLES),
            followed_by(clients.Learner, "train", lambda: timed_roles.note("trained")),
            followed_by(clients.Rollouts, "load_weights", lambda: timed_roles.note("loaded")),
            followed_by(SampleLog, "add", turns.after_step),
        ]:
            stack.enter_context(each)
        assert drive(config) == 0


def parts_of(spans):
    """Split each step into the seconds of its parts."""
    lines = (line.split(" ", 1) for line in Path(os.environ["CLOCK"]).read_text().splitlines())
    events, found = sorted((float(at), name) for at, name in lines), []
    for began, ended in spans:
        within = events[bisect(events, (began,)) : bisect(events, (ended,))]
        found.append(parts := Counter())
        for (a, _), (b, name) in pairwise([(began, ""), *within, (ended, "ended")]):
            parts[name] += b - a
    return found


def report_steps(turns, calm):
    kept, plain = (parts_of([spans[n] for n in calm]) for spans in (turns.kept, turns.plain))

    def row(title, names):
        ours, theirs = ([sum(e[n] for n in names) for e in job] for job in (kept, plain))
        added = mean_of([a - b for a, b in zip(ours, theirs, strict=True)])
        print(f"  {title:<42}{mean(theirs):7.3f}{mean(ours):9.3f}  {added:+.3f}")

    added = excess_of([each.total() for each in kept], [each.total() for each in plain])
    print(f"An undisturbed step: {added:+.1%}, over {len(calm)} steps")
    print(f"  {'Seconds':<42}  plain  raykeep  added")
    for name, title in PARTS.items():
        row(title, [name])
    row("All outside the three methods", PARTS.keys() - WORK)
    row("The step", PARTS)


def report_kills(turns, seconds, calm):
    incidents, costs = status(turns.config.run_dir)["incidents"], {}
    for (step, (share, role)), incident in zip(turns.plan.items(), incidents, strict=True):
        ended = turns.kept[step + 1][1] + time.time() - time.monotonic()
        assert incident["closed_at"] < ended, f"the kill in step {step} has cost a third step"
        usual = mean(seconds[n] for n in calm if abs(n - step) <= NEARBY)
        cost = seconds[step] + seconds[step + 1] - 2 * usual
        costs.setdefault(role, []).append((cost / usual, cost))
        print(
            f"  {step + share:5.2f} {role} {incident['doing']}: {cost / usual:.2f} steps; "
            f"{incident['check']}; {incident['done']}"
        )
    for role, some in costs.items():
        in_steps, in_seconds = zip(*some, strict=True)
        own = [each for each in incidents if each["actor"] == role]
        replayed = [int(re.findall(r"replayed (\d+)", each["done"])[0]) for each in own]
        phases = {name: mean(e["phases"].get(name, 0) for e in own) for name in own[0]["phases"]}
        print(
            f"A kill of the {role}: {mean_of(in_steps):.2f} steps, at worst {max(in_steps):.2f}; "
            f"{mean_of(in_seconds):.1f} s, over {len(some)} kills\n"
            f"  calls replayed: {mean(replayed):.1f}, at most {max(replayed)}; "
            f"checks: {dict(Counter(str(each['check']) for each in own))}\n"
            f"  seconds: {', '.join(f'{name} {each:.2f}' for name, each in phases.items())}"
        )


def report(turns, every):
    seconds, plain = ([b - a for a, b in spans] for spans in (turns.kept, turns.plain))
    calm = [n for n in range(WARM_UP, len(seconds)) if n not in turns.disturbed]
    saves = read_saves(RunFolder(Path(turns.config.run_dir)).actor("policy").history.saves).recent
    print(
        f"raykeep's undisturbed steps took {mean_of([seconds[n] for n in calm]):.2f} s, and its "
        f"first ones {', '.join(f'{each:.1f}' for each in seconds[1:WARM_UP])}. The policy saved "
        f"after steps {[each.step for each in saves]}"
    )
    if plain:
        report_steps(turns, calm)
    if turns.plan:
        report_kills(turns, seconds, calm)
    if plain and turns.plan:
        blocks = range(WARM_UP, len(seconds), every)
        useful = ratio_of(*([sum(job[n : n + every]) for n in blocks] for job in (plain, seconds)))
        print(f"Useful time, with a kill in every {every} steps: {useful:.1%}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", type=int, default=36, help="if there are no kills")
    parser.add_argument("--kills", type=int, default=0)
    parser.add_argument("--every", type=int, default=10, help="steps for each kill, at least 3")
    parser.add_argument("--roles", default="policy,reference,rollout", help="to kill")
    parser.add_argument("--alone", action="store_true", help="with no plain job")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_intermixed_args()
    if given.every < 3:
        parser.error("--every must leave an undisturbed step after the two that a kill may cost")
    (folder := given.folder.absolute()).mkdir(parents=True)
    os.environ["CLOCK"] = str(folder / "clock")
    steps = WARM_UP + (given.every * given.kills or given.steps)
    config = read_config("grpo", [*given.overrides, f"steps={steps}", f"run_dir={folder / 'run'}"])
    plan = plan_of(given.kills, given.every, given.roles.split(","), given.seed)
    run(config, turns := Turns(config, folder, plan, alone=given.alone))
    report(turns, given.every)
    if not given.alone:
        assert turns.norms == [row["grad_norm"] for row in metrics(folder / "run")]
    for large in ("actors", "versions", "model"):
        shutil.rmtree(folder / "run" / large)


if __name__ == "__main__":
    main()
