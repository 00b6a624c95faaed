"""A group that has died, with no checkpoint of its last step, resumes at another size."""

from contextlib import suppress

import pytest
import ray
import torch
import torch.distributed as dist
from ray.util.placement_group import placement_group, remove_placement_group

import raykeep
from raykeep.store import snapshots
from raykeep.store.folder import RunFolder
from raykeep.util import disk
from tests.support.resizing import Trainer
from tests.support.runs import kill_actor, status
from tests.support.states import assert_same

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("no_copies")]


class Ranks(raykeep.KeptActor):
    def __init__(self, only_at=None, *, averages=False):
        assert only_at in (None, dist.get_world_size())
        self.flat, self.original = Trainer(0), Trainer(0, use_orig_params=True)
        if averages:
            self.average = [torch.zeros_like(each) for each in self.flat.model.parameters()]

    def on_change(self, old, new): ...

    def train(self):
        self.flat.train()
        self.original.train()

    @raykeep.readonly
    def whole(self):
        return self.flat.whole(), self.original.whole()


class Died(Exception):
    pass


def launch(run_dir, size, until, *args, options=None, is_killed=False, **kwargs):
    """Returns the whole state by the number of finished steps. Step 2 is a snapshot."""
    states = {}
    with suppress(Died), raykeep.start(run_dir) as run:
        group = Ranks.options(name="policy", **options or {}).group(size, *args, **kwargs)
        run.transient("*")
        steps = run.steps(9, progress=False)
        states[run.step] = ray.get(group.whole.remote())[0]
        for step in steps:
            if step == until:
                raise Died
            if is_killed:
                kill_actor(run_dir, "policy/1")
            ray.get(group.train.remote())
            states[step + 1] = ray.get(group.whole.remote())[0]
            if step == 1:
                run.snapshot("second")
    history = (folder := RunFolder(run_dir)).actor("policy").history
    for each in snapshots.whole(folder):  # which a slow machine may have found time for
        if each.step > 2 and each.step == until:
            disk.remove_tree(history.checkpoint(each.positions["policy"]))
    return states


@pytest.fixture
def cores(cluster):
    """Returns options that put each rank in a bundle of the user's, of half the cluster's CPUs."""
    made, half = [], ray.cluster_resources()["CPU"] // 2

    def options(size, spare=0):
        for each in made:
            remove_placement_group(each)
        made[:] = [placement_group([{"CPU": half}] * (size + spare))]
        ray.get(made[0].ready())
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        places = [strategy(made[0], rank) for rank in range(size)]
        return {"num_cpus": half, "scheduling_strategy": raykeep.per_rank(places)}

    yield options
    for each in made:
        remove_placement_group(each)


def test_with_room_for_the_old_size_no_step_is_lost(cores, run_dir, capfd):
    before = launch(run_dir, 2, 3, options=cores(2))
    fewer = launch(run_dir, 1, 4, options=cores(1))
    more = launch(run_dir, 2, 5, options=cores(2), is_killed=True)
    assert_same(fewer[3], before[3])
    assert_same(more[4], fewer[4])
    told = capfd.readouterr().err
    assert told.count("has no checkpoint of its last step; replaying it at") == 2
    assert "differed" not in told
    assert status(run_dir)["steps_lost"] == 0


def test_with_no_room_the_run_goes_back_to_its_snapshot(cores, run_dir, capfd, monkeypatch):
    monkeypatch.setattr("raykeep.driver.actors.old_size._SECONDS_TO_PLACE", 1)
    before = launch(run_dir, 2, 3)
    after = launch(run_dir, 1, 3, options=cores(1, spare=1))
    assert list(after) == [2, 3]
    assert_same(after[2], before[2])
    told = capfd.readouterr().err
    assert "cannot be brought back at 2 ranks: the cluster has no room for that" in told
    assert "its snapshot of step 2; 1 step is lost, and done again" in told
    assert status(run_dir)["steps_lost"] == 1


def test_a_refusal_loses_nothing_though_the_old_size_has_failed_too(cluster, run_dir, capfd):
    before = launch(run_dir, 2, 3, 2, averages=True)
    with pytest.raises(raykeep.RaykeepError, match=r"average\.0 has the shape of a rank's shard"):
        launch(run_dir, 1, 4, 1, averages=True)
    assert "cannot be brought back at 2 ranks" in capfd.readouterr().err
    assert_same(launch(run_dir, 2, 3, 2, averages=True), {3: before[3]})
