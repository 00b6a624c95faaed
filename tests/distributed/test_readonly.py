"""What a rank's read-only calls change is kept, though the ranks differ in it."""

import os
import random
import signal

import ray
import torch
import torch.distributed as dist

import raykeep


class Rank(raykeep.KeptActor):
    def __init__(self):
        self.generator, self.table = random.Random(dist.get_rank()), torch.zeros(1 << 19)

    @raykeep.readonly
    def draw(self):
        return self.generator.random()

    @raykeep.readonly
    def evaluate(self, rank):
        dist.all_reduce(total := torch.tensor(rank + 1.0))
        if rank == dist.get_rank():
            self.table[1001] += total
        return self.table[1001].item()

    @raykeep.readonly
    def pid(self):
        return os.getpid()


def test_changes_on_one_rank_alone_come_back(cluster, run_dir):
    drawn, totals = [], []
    with raykeep.start(run_dir) as run:
        ranks = Rank.group(2)
        for step in run.steps(3, progress=False):
            drawn.append(ray.get(ranks[1].draw.remote()))
            totals.append(ray.get(ranks.evaluate.remote(step % 2)))
            if step == 2:
                os.kill(ray.get(ranks[0].pid.remote()), signal.SIGKILL)
                totals.append(ray.get(ranks.evaluate.remote(1)))
                drawn.append(ray.get(ranks[1].draw.remote()))
    plain = random.Random(1)
    assert drawn == [plain.random() for _ in range(4)]
    assert totals == [[2, 0], [2, 4], [4, 4], [4, 8]]
