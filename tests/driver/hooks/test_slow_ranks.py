import os
import random
import time

import pytest
import ray

import raykeep
from raykeep.distributed.pace import Pace, times_behind
from raykeep.driver.hooks.slow_ranks import Lateness
from tests.support.runs import status


def step_of(ticks_by_rank):
    """One call, in which each rank computes for its ticks and then joins one collective."""
    length = max(ticks_by_rank)
    return [
        Pace([("train", 1)], {tick: (0, int(tick >= own)) for tick in range(length)})
        for own in ticks_by_rank
    ]


def named(steps):
    record, slow = None, {}
    for ranks in steps:
        record = record or Lateness([0] * len(ranks))
        slow |= record.add(*times_behind(ranks))
    return slow


@pytest.mark.parametrize("size", [2, 3, 8])
def test_uneven_batches_name_no_rank_and_a_slow_one_among_them_is_named(size):
    def steps(count, slow):
        dice = random.Random(size)
        for _ in range(count):
            yield step_of([int(dice.uniform(15, 25) * (1 + (n in slow))) for n in range(size)])

    assert named(steps(1000, [])) == {}
    assert named(steps(20, [1])) == {1: pytest.approx(0.45, abs=0.1)}
    assert set(named(steps(20, range(size // 2)))) == set(range(size // 2))  # as on one bad node


def test_a_call_or_a_collective_that_one_rank_alone_makes_is_no_slowness():
    alone = Pace([("train", 1), ("publish", 0)], dict.fromkeys(range(20), (1, 0)))
    idle = Pace([("train", 1)], dict.fromkeys(range(20), (1, None)))
    assert times_behind([alone, idle]) == ([0, 0], 0)
    pushing = Pace([("sync", 9)], dict.fromkeys(range(20), (0, 5)))
    assert times_behind([pushing, Pace([("sync", 1)], dict.fromkeys(range(20), (0, 1)))])[0] == [
        0,
        0,
    ]


class Layers(raykeep.KeptActor):
    def train(self, slow):
        import torch

        for _ in range(4):
            time.sleep(0.04 if int(os.environ["RANK"]) == slow else 0.02)
            torch.distributed.barrier()


@pytest.mark.clusters
def test_a_rank_that_collectives_hide_is_named_once(cluster, run_dir):
    with raykeep.start(run_dir) as run:
        even, uneven = (Layers.options(name=name).group(3) for name in ("even", "uneven"))
        for _ in run.steps(160):
            ray.get([*even.train.remote(None), *uneven.train.remote(2)])
    (warning,) = status(run_dir)["warnings"]
    assert (warning["kind"], warning["actor"]) == ("slow_rank", "uneven/2")
    assert "is steadily slower than its peers" in warning["text"]
