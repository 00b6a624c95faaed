"""What raykeep costs a verl job: an undisturbed step, and a kill beside verl's own checkpoints.

    python scripts/loopback_only.py .venv-verl-cpu/bin/python -m benchmarks.verl FOLDER
    ... FOLDER --kills 5

It runs verl's defaults, the V1 trainer on FSDP1 with its queue polled every 2 s. All jobs have the
plug-in with which V1 repeats, so their weights are compared.

A machine's speed drifts, so the undisturbed jobs take their steps in turn. The baseline for a kill
saves at every step, is not charged for that, and is restarted at once. No interval does better.
"""

import argparse
import json
import os
import random
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median

import torch
import transformers

from benchmarks.estimates import excess_of
from tests.support.faults import Faults
from tests.support.runs import Job, actor_status, incidents
from tests.support.verl_job import PLAIN, environment, overrides, pushes, write_task

WARM_UP, APART = 3, 3  # steps


class Contender:
    def __init__(self, folder, words, *, kept, **variables):
        folder.mkdir()
        self.folder, self.run, self.faults = folder, folder / "run", Faults(folder / "faults")
        launch = "-m", "raykeep", "launch", "--dir", self.run, "--", sys.executable
        self.command = [*(launch if kept else ()), *PLAIN, *words]
        self.variables = environment(self.faults, "verl_repeat") | {"POLL_SECONDS": "2"} | variables
        self.variables["VERL_USE_EXTERNAL_MODULES"] += ",benchmarks.verl_clock"

    def start(self):
        self.job = Job(self.folder, *self.command, env=self.variables, cwd=self.folder)
        return self.job

    def wait_for(self, step):
        self.job.until((self.faults.folder / f"ended-{step}").exists, f"step {step}")

    def seconds(self):
        """Each step's, from when the job first went on after the one before."""
        lines = map(str.split, reversed((self.faults.folder / "clock").read_text().splitlines()))
        clock = {int(step): (float(ended), float(went_on)) for step, ended, went_on in lines}
        return {step: clock[step][0] - clock[step - 1][1] for step in sorted(clock)[1:]}

    def cost_of_a_kill_in(self, step):
        """Over that step and the next, which a new process may slow too. Every third is calm."""
        seconds = self.seconds()
        calm = median(each for number, each in seconds.items() if number % APART == APART - 1)
        return seconds[step] + seconds[step + 1] - 2 * calm


def undisturbed(folder, words, steps):
    both = [
        Contender(folder / f"calm-{k}", words(steps), kept=k, IN_TURN="") for k in (False, True)
    ]
    with ExitStack() as stack:
        for each in both:
            stack.enter_context(each.start())
        for each in both:
            each.wait_for(1)
        for step in range(1, steps):
            for each in both:
                (each.faults.folder / f"go-{step}").touch()
                each.wait_for(step + 1)
        for each in both:
            (each.faults.folder / f"go-{steps}").touch()
            each.job.finish()
    assert pushes(both[0].faults) == pushes(both[1].faults)
    plain, kept = (list(each.seconds().values())[WARM_UP:] for each in both)
    print(
        f"A step: {excess_of(kept, plain):+.1%}; verl {mean(plain):.3f} s, raykeep "
        f"{mean(kept):.3f} s, over {len(kept)} steps"
    )
    return mean(plain)


def killed(each, victims, step_seconds):
    """Kill each at a random moment of a step, and return the mean cost by victim."""
    draw, steps = random.Random(0), range(APART, APART * len(victims) + 1, APART)
    with ExitStack() as stack:
        stack.enter_context(each.start())
        for step, victim in zip(steps, victims, strict=True):
            each.wait_for(step - 1)
            time.sleep(draw.uniform(0.05, 0.8) * step_seconds)
            if victim == "the job":
                each.job.kill_everything()
                stack.enter_context(each.start())
            elif victim == "driver":
                os.kill(
                    json.loads((each.run / "run.json").read_text())["driver_pid"], signal.SIGKILL
                )
            else:
                os.kill(actor_status(each.run, victim)["pid"], signal.SIGKILL)
        each.job.finish()
    means = dict.fromkeys(victims)
    for victim in means:
        costs = [
            each.cost_of_a_kill_in(s) for s, v in zip(steps, victims, strict=True) if v == victim
        ]
        means[victim] = mean(costs)
        each_one = ", ".join(f"{cost:.1f}" for cost in costs)
        print(f"{each.folder.name}, a kill of {victim}: {mean(costs):.1f} s ({each_one})")
    print("  phases:", *incidents(each.run, "actor", "phases"), sep="\n    ")
    return means


def widen(model, width, layers):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    config = transformers.AutoConfig.from_pretrained(model, head_dim=width // 2, **sizes)
    torch.manual_seed(0)
    (wider := transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(model)
    print(f"{wider.num_parameters() / 1e6:.2f}M parameters")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--legacy", action="store_true", help="the trainer before V1")
    parser.add_argument("--strategy", choices=["fsdp", "fsdp2"], default="fsdp")
    parser.add_argument("--kills", type=int, default=0, help="of a rank, and of an agent loop")
    parser.add_argument("--unforked", action="store_true", help="also kill with no forked workers")
    given = parser.parse_args()
    task = write_task(given.folder / "task", rows=400)
    widen(task / "model", given.width, given.layers)

    def words(steps):
        return overrides(task, steps=steps, strategy=given.strategy, v1=not given.legacy)

    step_seconds = undisturbed(given.folder, words, given.steps)
    if not given.kills:
        return
    saving = "trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=2"
    several = ["policy/1", "agent_loop_worker_0"] * given.kills + ["server_0", "driver"] * 2
    costs, weights = {}, dict(pushes(Faults(given.folder / "calm-False/faults")))
    for name, victims, more, variables in [
        ("verl", ["the job"] * 2, saving, {}),
        ("raykeep", several, (), {}),
        *[("unforked", ["policy/1", "server_0"], (), {"RAYKEEP_PRELOAD": ""})] * given.unforked,
    ]:
        command = [*words(APART * len(victims) + 2), *more]
        each = Contender(given.folder / name, command, kept=name != "verl", **variables)
        costs[name] = killed(each, victims, step_seconds)
        shares = (f"{v} {cost / costs['verl']['the job']:.0%}" for v, cost in costs[name].items())
        print("  of the baseline's:", ", ".join(shares))
        same = [
            checksum == weights[step] for step, checksum in pushes(each.faults) if step in weights
        ]
        print(f"  {sum(same)} of {len(same)} pushes have the undisturbed run's weights")


if __name__ == "__main__":
    main()
