"""What `raykeep launch` costs a TRL job: an undisturbed step, and a kill beside `guard`'s.

    python scripts/loopback_only.py python -m benchmarks.trl_launch FOLDER

The job is TRL's GRPOTrainer on the default job's task and model, in one process. A machine's speed
drifts, so the undisturbed jobs take their steps in turn. Under `guard` it has `save_steps=10`, and
is not charged for its saves. The kills come in the middle of two steps, which lie as far before the
middle of that interval as after it, so that they lose what a kill loses on average.
"""

import argparse
import os
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import mean

from benchmarks.estimates import excess_of
from benchmarks.trl_step import trainer_of
from tests.support.runs import Job

WARM_UP = 3  # steps, in which the two copies touch their pages for the first time
KILLED_IN = 13, 18


def train(folder, steps, is_guarded, resume):
    """Notes when each step ends and when the job goes on, and waits for its turn if it must."""

    def on_step(step):
        ended = time.time()
        (folder / f"ended-{step}").write_text(str(os.getpid()))
        while (folder / f"hold-{step}").exists():
            time.sleep(0.02)
        with (folder / "clock").open("a") as file:
            print(step, ended, time.time(), file=file)

    more = {"save_strategy": "steps", "save_steps": 10} if is_guarded else {}
    trainer = trainer_of(folder / "out", [f"steps={steps}"], on_step, **more)
    trainer.train(resume)
    total = sum(each.double().sum().item() for each in trainer.model.state_dict().values())
    (folder / "weights").write_text(repr(total))


class Contender:
    def __init__(self, folder, steps, *front):
        folder.mkdir(parents=True)
        self.folder = folder
        words = "-m", "benchmarks.trl_launch", folder, f"--job={steps}"
        front = ["-m", "raykeep", *front, "--dir", folder / "run", "--", sys.executable] * bool(
            front
        )
        self._words = [*front, *words, *["--guarded"] * ("guard" in front)]

    def start(self):
        self.job = Job(self.folder, *self._words)
        return self.job

    def wait_for(self, step):
        path = self.folder / f"ended-{step}"
        return int(self.job.until(lambda: path.exists() and path.read_text(), f"step {step}"))

    def seconds(self):
        """Each step's, from when the job first went on after the one before."""
        lines = map(str.split, reversed((self.folder / "clock").read_text().splitlines()))
        clock = {int(step): (float(ended), float(went_on)) for step, ended, went_on in lines}
        return {step: clock[step][0] - clock[step - 1][1] for step in sorted(clock)[1:]}


def undisturbed(folder, steps):
    """Returns the plain job, whose steps are what a killed job's would have taken."""
    both = Contender(folder / "plain", steps), Contender(folder / "calm", steps, "launch")
    with ExitStack() as stack:
        for each in both:
            for step in range(1, steps + 1):
                (each.folder / f"hold-{step}").touch()
            stack.enter_context(each.start())
            each.wait_for(1)
        for step in range(1, steps + 1):
            for each in both:
                (each.folder / f"hold-{step}").unlink()
                each.wait_for(step + 1) if step < steps else each.job.finish()
    plain, kept = ([*each.seconds().values()][WARM_UP - 1 :] for each in both)
    first = [sum([*each.seconds().values()][: WARM_UP - 1]) for each in both]
    print(
        f"A step: {excess_of(kept, plain):+.1%}; TRL {mean(plain):.2f} s, under launch "
        f"{mean(kept):.2f} s, over {len(kept)} steps. "
        f"The first copies add {first[1] - first[0]:.1f} s"
    )
    assert len({(each.folder / "weights").read_text() for each in both}) == 1
    return both[0]


def killed(each, plain):
    """A cost is over that step and the next two, which a new process may slow too."""
    calm = plain.seconds()
    with each.start() as job:
        for step in KILLED_IN:
            pid = each.wait_for(step - 1)
            time.sleep(calm[step] / 2)
            os.kill(pid, signal.SIGKILL)
        job.finish()
    seconds = each.seconds()
    costs = [sum(seconds[n] - calm[n] for n in range(step, step + 3)) for step in KILLED_IN]
    is_the_same = (each.folder / "weights").read_text() == (plain.folder / "weights").read_text()
    print(
        f"A kill under {each.folder.name}: {mean(costs):.1f} s "
        f"({', '.join(f'{cost:.1f}' for cost in costs)}); the plain job's weights: {is_the_same}"
    )
    return mean(costs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--no-kills", action="store_true")
    parser.add_argument("--job", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--guarded", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--resume", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.job:
        train(given.folder, given.job, given.guarded, given.resume)
        return
    folder, steps = given.folder, KILLED_IN[-1] + 2
    plain = undisturbed(folder, steps)
    if not given.no_kills:
        resuming = f"--checkpoints={folder}/guard/out/checkpoint-*", "--resume-with=--resume {}"
        guarded = Contender(folder / "guard", steps, "guard", "--restarts=2", *resuming)
        ours = killed(Contender(folder / "launch", steps, "launch"), plain)
        print(f"  of guard's: {ours / killed(guarded, plain):.0%}")


if __name__ == "__main__":
    main()
