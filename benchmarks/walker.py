"""What the walker adds to the default job, and to a small and a large model.

    python scripts/loopback_only.py python -m benchmarks.walker FOLDER [key=value ...]

A step varies by more than the walker costs, so each actor adds up the time that it spends there.
The sum is over all actors, and includes their look at themselves after `__init__`.
"""

import json
import statistics
import time
from collections import Counter

import torch

from benchmarks.checks import folder_and_overrides, run_timed
from raykeep.actor.process.loss_check import LossCheck
from raykeep.state.live_objects import LiveObjects
from raykeep.state.proof import prove


def timed(role, log):
    class Timed(role):
        def __init__(self, *args):
            from raykeep.actor.process import loss_check
            from raykeep.actor.saving import save_scheduler

            asked = []

            def wrap(owner, name):
                function = getattr(owner, name)

                def with_a_clock(*args, **kwargs):
                    began, result = time.perf_counter(), function(*args, **kwargs)
                    label = name
                    if name == "prove":
                        label = "a proof that it asked for" if asked else name
                    elif name != "after_setup":
                        asked[:] = [name] * (result is True)
                    with log.open("a") as file:
                        print(json.dumps([label, time.perf_counter() - began]), file=file)
                    return result

                setattr(owner, name, with_a_clock)

            for name in ("after_setup", "has_news", "suspects_a_loss", "confirm"):
                wrap(loss_check.LossCheck, name)
            wrap(save_scheduler, "prove")  # which the last two call
            super().__init__(*args)

    return Timed


def default_job(folder, overrides):
    steps, log = run_timed(folder, overrides, timed)
    seconds, counts = Counter(), Counter()
    for name, spent in log:
        seconds[name] += spent
        counts[name] += 1
    for name in seconds:
        print(f"{name}: {counts[name]} times, {seconds[name]:.3f} s")
    # Each proof is in the sum twice. One that the walker did not ask for is made without it too.
    walker = seconds.total() - 2 * seconds["prove"] - seconds["a proof that it asked for"]
    total = steps[-1]["ended"] - steps[0]["began"]
    print(f"the walker: {walker:.3f} s, {walker / total:.2%} of {len(steps)} steps, {total:.1f} s")


class Layers:
    def __init__(self, width):
        self.model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(16)))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)


def one_check(width):
    actor, live_objects = Layers(width), LiveObjects(hold=False)
    live_objects.add_new(actor, {}, {})
    (check := LossCheck(Layers, live_objects.surroundings)).after_setup(actor)
    actor.model(torch.ones(width)).sum().backward()
    actor.optimizer.step()
    check.note_a_call()
    plan = prove(actor, live_objects, 1 << 26, is_rank=False)[1]
    assert not check.suspects_a_loss(actor, lambda: plan)
    return check.seconds


def main():
    default_job(*folder_and_overrides())
    for width in (32, 1024, 4096):
        seconds = statistics.median(one_check(width) for _ in range(3))
        print(f"{16 * 4 * width**2 / 2**20:.2f} MiB of weights: {1000 * seconds:.1f} ms")


if __name__ == "__main__":
    main()
