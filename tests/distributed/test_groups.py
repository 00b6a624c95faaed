import asyncio
import time
from collections.abc import Sequence

import pytest
import ray
from ray.util.placement_group import placement_group_table

import raykeep
from raykeep.distributed.rendezvous import device_index
from tests.support.actors import Tally
from tests.support.ranks import Summer
from tests.support.runs import incidents, status

# Each with the rank that dies there.
DEATHS = [
    (1, "before-collective-1"),  # its peer waits in the collective
    (0, "after-collective-2"),  # its peer has finished the call and replied
    (1, "gathered-3"),  # the same in a read-only call
]


def test_ranks_die_and_recover_together_and_nobody_else_does(cluster, tmp_path, faults):
    def play(name):
        with raykeep.start(tmp_path / name) as run:
            group = Summer.options(name="sum").group(2, faults)
            bystander = Tally.options(name="bystander").remote(faults)
            pid, results = ray.get(bystander.pid.remote()), []
            for step in run.steps(5):
                results.append(ray.get([rank.add.remote(step) for rank in group]))
                results.append(ray.get(group[1].count.remote()))
                if step == 3 and name == "killed":
                    faults.of(0).arm("before-collective-0")  # reached again only by a replay
                results.append(ray.get(group.gather.remote(step)))
            assert ray.get(bystander.pid.remote()) == pid
        return results

    expected = play("calm")
    for rank, point in DEATHS:
        faults.of(rank).arm(point)
    assert play("killed") == expected
    assert faults.armed() == []
    assert incidents(tmp_path / "killed", "actor", "doing", "outcome") == [
        ("sum/1", "in add", "recovered"),
        ("sum/0", "in add", "recovered"),
        ("sum/1", "in gather", "died_again"),
        ("sum/0", "while replaying its journal", "recovered"),
    ]
    restarts = {a["name"]: a["restarts"] for a in status(tmp_path / "killed")["actors"]}
    assert restarts == {"sum/0": 4, "sum/1": 4, "bystander": 0, "watchdog": 0}


@ray.remote(num_cpus=0)
def add_through(group, value):
    return ray.get(group.add.remote(value))


def test_a_group_is_a_sequence_and_an_exception_leaves_no_rank_stuck(cluster, run_dir, faults):
    async def gathered(group):
        return await asyncio.gather(*[rank.environment.remote() for rank in group])

    with raykeep.start(run_dir) as run:
        group = Summer.options(name="sum").group(2, faults)
        assert isinstance(group, Sequence)
        (first, backend), (second, _) = asyncio.run(gathered(group))
        assert (first[:4], backend) == (["0", "0", "2", "127.0.0.1"], "gloo")
        assert second == ["1", "1", *first[2:]]
        assert len(set(ray.get(add_through.remote(group, 0)))) == 1

        # Every rank raises, or one that was called alone: the calls take effect as ever.
        for ref in [*group.add.remote(1, "all"), group[0].add.remote(1, 0)]:
            with pytest.raises(ValueError, match="dislikes 1"):
                ray.get(ref)
        assert ray.get(group.count.remote()) == [3, 2]

        for step in run.steps(2):
            if step == 1:
                break  # before the last step's checkpoint
            before = ray.get(group.gather.remote(0))
            refs = group.add.remote(2, 1)
            later = group.gather.remote(0)
            with pytest.raises(ValueError, match="rank 1 dislikes 2"):
                ray.get(refs)
            assert incidents(run_dir, "actor") == []  # it came before the restart
            with pytest.raises(ValueError, match="rank 1 dislikes 2"):
                ray.get(refs[0])
            assert ray.get(later) == before
            group.add.remote(3)
            after = ray.get(group.gather.remote(0))
    assert incidents(run_dir, "actor", "cause", "outcome") == [("sum/1", "exception", "recovered")]
    assert "while sum/0 waited in a collective" in incidents(run_dir, "evidence")[0][0]

    with raykeep.start(run_dir) as run:  # a later launch's replay leaves that call out too
        group = Summer.options(name="sum").group(2, faults)
        run.steps(1)
        assert ray.get(group.gather.remote(0)) == after
    assert {each["state"] for each in placement_group_table().values()} == {"REMOVED"}


def test_a_collective_that_a_rank_stays_away_from_ends_at_its_timeout(cluster, run_dir, faults):
    def late_at_first(summer):
        if summer.rank and not (tried := faults.folder / "tried").exists():
            tried.touch()
            while True:  # busy, as a wait for a GPU is, and so not still
                time.sleep(0.01)
        return summer.add(1)

    with raykeep.start(run_dir):
        with pytest.raises(raykeep.RaykeepError, match="collective_timeout is for a group"):
            Summer.options(collective_timeout=5).remote(faults)
        group = Summer.options(collective_timeout=5).group(2, faults)
        first, second = ray.get([rank.__ray_call__.remote(late_at_first) for rank in group])
    assert (first, incidents(run_dir, "cause")) == (second, ["hang"])


@pytest.mark.parametrize(("visible", "index"), [("3", 0), ("0,1,2,3", 3), ("2,3", 1), ("", 3)])
def test_a_ranks_device_follows_what_is_visible_and_not_rays_flag(monkeypatch, visible, index):
    monkeypatch.setenv("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert device_index(3) == index
