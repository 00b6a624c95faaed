"""A group's ranks take a change together, at their old size or at another."""

import os
import signal

import pytest
import ray
import torch
import torch.distributed as dist

import raykeep
from raykeep.errors import Refused


class Rank(raykeep.KeptActor):
    def __init__(self, rate, start):
        self.rank, self.value, self.changes = dist.get_rank(), start, 0
        self.optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], rate)

    def step(self):
        self.value += 1
        return self.rank, self.value, self.changes, self.optimizer.param_groups[0]["lr"]

    @raykeep.readonly
    def pid(self):
        return os.getpid()


class Following(Rank):
    def on_change(self, old, new):
        dist.all_reduce(shift := torch.tensor(new["start"] - old["start"]))
        self.value, self.changes = self.value + shift.item(), self.changes + 1


@pytest.mark.steering
def test_one_ranks_change_is_refused_or_taken_by_all(cluster, run_dir):
    def launch(steps, cls, rate, starts, kill=False):
        with raykeep.start(run_dir) as run:
            group = cls.options(name="ranks").group(len(starts), rate, raykeep.per_rank(starts))
            for _ in run.steps(steps, progress=False):
                if kill:
                    os.kill(ray.get(group[0].pid.remote()), signal.SIGKILL)
                found = ray.get(group.step.remote())
        return found

    launch(1, Rank, 0.1, [0, 0])
    with pytest.raises(Refused, match="the argument start of __init__: value is now built"):
        launch(2, Rank, 0.1, [0, 10])
    assert launch(2, Following, 0.1, [0, 10], kill=True) == [(0, 12, 1, 0.1), (1, 12, 1, 0.1)]
    assert launch(3, Following, 0.5, [0]) == [(0, 13, 2, 0.5)]
