"""What `raykeep launch` costs a TRL job: an undisturbed step, and a kill beside `guard`'s.

    python scripts/loopback_only.py python -m benchmarks.trl_launch FOLDER [key=value ...]

The job is TRL's GRPOTrainer on the default job's task and model, in one process. A machine's speed
drifts, so the plain and the launched job take their steps in turn. Under `guard` it has
`save_steps=10`, and is not charged for its saves. The kills come in the middle of two steps, which
lie as far before the middle of that interval as after it, so that they lose what a kill loses on
average.
"""

import argparse
import os
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import mean

import transformers

from benchmarks.estimates import excess_of
from benchmarks.trl_step import trainer_of
from tests.support.runs import Job

WARM_UP = 3  # steps, in which the two copies touch their pages for the first time
KILLED_IN = 13, 18
AFTER_A_KILL = 2  # steps that count as its cost, as a new process may slow the next one too
STEPS = KILLED_IN[-1] + AFTER_A_KILL - 1


def train(folder, overrides, is_guarded, resume):
    """Notes when each step ends and when the job goes on, and waits for its turn if it must."""

    def on_step(step):
        ended = time.time()
        (folder / f"ended-{step}").write_text(str(os.getpid()))
        while (folder / f"hold-{step}").exists():
            time.sleep(0.02)
        with (folder / "clock").open("a") as file:
            print(step, ended, time.time(), file=file)

    class Beginnings(transformers.TrainerCallback):
        def on_step_begin(self, args, state, *_, **__):
            with (folder / "beginnings").open("a") as file:
                print(state.global_step + 1, time.time(), file=file)

    more = {"save_strategy": "steps", "save_steps": 10} if is_guarded else {}
    trainer = trainer_of(folder / "out", [*overrides, f"steps={STEPS}"], on_step, **more)
    trainer.add_callback(Beginnings())
    trainer.train(resume)
    total = sum(each.double().sum().item() for each in trainer.model.state_dict().values())
    (folder / "weights").write_text(repr(total))


class Contender:
    def __init__(self, folder, overrides, *front):
        folder.mkdir(parents=True)
        self.folder = folder
        words = "-m", "benchmarks.trl_launch", folder, *overrides
        front = ["-m", "raykeep", *front, "--dir", folder / "run", "--", sys.executable] * bool(
            front
        )
        self._words = [*front, *words, "--job", "guarded" if "guard" in front else "plain"]

    def start(self):
        self.job = Job(self.folder, *self._words)
        return self.job

    def wait_for(self, step):
        path = self.folder / f"ended-{step}"
        return int(self.job.until(lambda: path.exists() and path.read_text(), f"step {step}"))

    def _first_times(self, name):
        lines = map(str.split, reversed((self.folder / name).read_text().splitlines()))
        return {int(step): [*map(float, times)] for step, *times in lines}

    def seconds(self):
        """Each step's, from when the job first went on after the one before."""
        clock = self._first_times("clock")
        return {step: clock[step][0] - clock[step - 1][1] for step in sorted(clock)[1:]}

    def pauses(self):
        """The seconds from there until the step's work began."""
        clock, began = self._first_times("clock"), self._first_times("beginnings")
        return {step: began[step][0] - clock[step - 1][1] for step in sorted(clock)[1:]}


def kill_in(each, step, seconds):
    pid = each.wait_for(step - 1)
    time.sleep(seconds / 2)
    os.kill(pid, signal.SIGKILL)


def in_turn(plain, kept):
    """Run both to their ends. A kill comes after half the time of the plain job's step."""
    with ExitStack() as stack:
        for each in (plain, kept):
            for step in range(1, STEPS + 1):
                (each.folder / f"hold-{step}").touch()
            stack.enter_context(each.start())
            each.wait_for(1)
        for step in range(2, STEPS + 1):
            seconds = 0.0
            for each in (plain, kept):
                (each.folder / f"hold-{step - 1}").unlink()
                began = time.monotonic()
                if each is kept and step in KILLED_IN:
                    kill_in(each, step, seconds)
                each.wait_for(step)
                seconds = time.monotonic() - began
        for each in (plain, kept):
            (each.folder / f"hold-{STEPS}").unlink()
            each.job.finish()


def report_the_steps(plain, kept):
    disturbed = {step + later for step in KILLED_IN for later in range(AFTER_A_KILL)}
    calm = [step for step in range(WARM_UP + 1, STEPS + 1) if step not in disturbed]
    then, now = ([each.seconds()[step] for step in calm] for each in (plain, kept))
    first = [sum(each.seconds()[step] for step in range(2, WARM_UP + 1)) for each in (plain, kept)]
    saving = mean(kept.pauses()[step] - plain.pauses()[step] for step in calm)
    print(f"A step: {excess_of(now, then):+.1%}; TRL {mean(then):.2f} s, launch {mean(now):.2f} s")
    print(f"  over {len(calm)} steps, each of which waits {saving:.2f} s for its copy")
    print(f"  the first copies add {first[1] - first[0]:.1f} s")


def cost_of_a_kill(each, plain):
    now, then = each.seconds(), plain.seconds()
    costs = [sum(now[n] - then[n] for n in range(at, at + AFTER_A_KILL)) for at in KILLED_IN]
    is_the_same = (each.folder / "weights").read_text() == (plain.folder / "weights").read_text()
    print(
        f"A kill under {each.folder.name}: {mean(costs):.1f} s "
        f"({', '.join(f'{cost:.1f}' for cost in costs)}); the plain job's weights: {is_the_same}"
    )
    return mean(costs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("overrides", nargs="*", help="of conf/grpo.yaml")
    parser.add_argument("--job", choices=["plain", "guarded"], help=argparse.SUPPRESS)
    parser.add_argument("--resume", help=argparse.SUPPRESS)
    given = parser.parse_args()
    folder, overrides = given.folder, given.overrides
    if given.job:
        train(folder, overrides, given.job == "guarded", given.resume)
        return
    plain, kept = (
        Contender(folder / "plain", overrides),
        Contender(folder / "launch", overrides, "launch"),
    )
    in_turn(plain, kept)
    report_the_steps(plain, kept)
    ours = cost_of_a_kill(kept, plain)
    resuming = f"--checkpoints={folder}/guard/out/checkpoint-*", "--resume-with=--resume {}"
    guarded = Contender(folder / "guard", overrides, "guard", "--restarts=2", *resuming)
    with guarded.start() as job:
        for step in KILLED_IN:
            kill_in(guarded, step, plain.seconds()[step])
        job.finish()
    print(f"  launch's is {ours / cost_of_a_kill(guarded, plain):.0%} of that")


if __name__ == "__main__":
    main()
