"""Groups as trainers' own launchers make them."""

import os
from datetime import timedelta

import pytest
import ray
import torch
import torch.distributed as dist
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import raykeep
from raykeep.driver.cluster import placement
from tests.support.runs import BARE_RAY, kill_actor, run_python


class OwnInit(raykeep.KeptActor):
    def __init__(self, size, rank, port):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        address, timeout = f"tcp://127.0.0.1:{port}", timedelta(seconds=77)
        dist.init_process_group("gloo", address, timeout, rank=rank, world_size=size)
        self.total = torch.zeros(())

    def add(self, value):
        dist.all_reduce(part := torch.tensor(float(value)))
        self.total += part
        timeout = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout
        return self.total.item(), timeout.seconds, os.environ["OWN"]


@pytest.mark.long
def test_ranks_have_their_own_arguments_options_and_init(cluster, run_dir):
    variables = raykeep.per_rank(lambda rank: {"env_vars": {"OWN": f"of {rank}"}})
    with raykeep.start(run_dir) as run:
        kept = OwnInit.options(name="g", runtime_env=variables)
        group = kept.group(2, 2, rank=raykeep.per_rank(range(2)), port=29517)
        for step in run.steps(2, progress=False):
            if step:
                kill_actor(run_dir, "g/0")
            results = ray.get(group.add.remote(raykeep.per_rank([1, 10])))
        assert results == [(22, 77, "of 0"), (22, 77, "of 1")]
        with pytest.raises(raykeep.RaykeepError, match="3 values for a group of 2"):
            group.add.remote(raykeep.per_rank([1, 2, 3]))
        with pytest.raises(raykeep.RaykeepError, match="not inside another"):
            group.add.remote([raykeep.per_rank([1, 2])])
        with pytest.raises(raykeep.ActorLost, match="given rank 0 of 1, and this is rank"):
            ray.get(OwnInit.group(2, 1, 0, 29517).add.remote(1))


def test_ranks_fill_the_bundles_of_the_users_placement_groups(cluster):
    one, other = (placement_group([{"CPU": 0.2}] * 2) for _ in range(2))

    def places(size, strategy, cpus=0.1):
        ranks = placement.checked("g", size, {"scheduling_strategy": strategy, "num_cpus": cpus})
        found = (each["scheduling_strategy"] for each in ranks)
        return [
            (each.placement_group == other, each.placement_group_bundle_index) for each in found
        ]

    try:
        assert places(4, [one, other]) == [(0, 0), (0, 1), (1, 0), (1, 1)]
        assert places(4, PlacementGroupSchedulingStrategy(one)) == [(0, 0), (0, 0), (0, 1), (0, 1)]
        assert places(2, PlacementGroupSchedulingStrategy(one, 1)) == [(0, 1), (0, 1)]
        assert places(2, PlacementGroupSchedulingStrategy(one, 0), 0.2) == [(0, 0), (0, 1)]
        with pytest.raises(raykeep.RaykeepError, match="cannot share 2 bundles equally"):
            places(3, one)
        with pytest.raises(raykeep.RaykeepError, match="do not fit in the bundle"):
            places(4, one, cpus=0.2)
    finally:
        remove_placement_group(one)
        remove_placement_group(other)


FRACTIONS = """
import sys, ray, raykeep
from ray.util.placement_group import placement_group

class Rank(raykeep.KeptActor):
    def gpus(self):
        return ray.get_gpu_ids()

with raykeep.start(sys.argv[1], ray_init={"num_gpus": 3}):  # which Ray takes on trust
    shared = placement_group([{"GPU": 1}] * 2)
    roles = [Rank.options(num_gpus=0.2, scheduling_strategy=shared).group(2) for _ in range(2)]
    policy, reference = (ray.get(each.gpus.remote()) for each in roles)
    assert policy == reference and policy[0] != policy[1], (policy, reference)
    try:
        ray.get(Rank.options(name="packed", num_gpus=0.2).group(2).gpus.remote())
    except raykeep.ActorLost as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.long
def test_ranks_may_have_a_fraction_of_a_gpu_but_not_the_same_one(tmp_path, run_dir):
    job = run_python(tmp_path, "-c", FRACTIONS, run_dir, env=BARE_RAY)
    assert "Ray has put ranks 0 and 1 of packed on GPU" in job.stdout
