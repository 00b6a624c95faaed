import pytest
import ray
import torch

import raykeep
from raykeep.checkpoint.manifest import read_manifest
from tests.support.ranks import Learner
from tests.support.runs import cli, kill_actor
from tests.support.states import assert_same

pytestmark = pytest.mark.usefixtures("no_copies")


def learners(size):
    learner = Learner.options(name="learner")
    return learner.group(size) if size > 1 else [learner.remote()]


def on_all(ranks, method, *args):
    return ray.get([getattr(rank, method).remote(*args) for rank in ranks])


@pytest.mark.long
def test_a_run_goes_on_at_other_sizes_with_the_same_state(cluster, run_dir, capfd):
    """The first and the third launch stop with no checkpoint of their last step."""
    state = average = None
    for launch, size in enumerate([2, 3, 1, 2]):
        with raykeep.start(run_dir) as run:
            ranks = learners(size)
            steps = run.steps(launch + 1 + (launch % 2 == 0))
            assert on_all(ranks, "place") == [(rank, size, size) for rank in range(size)]
            for each in on_all(ranks, "whole_state") if launch else ():
                assert_same(each, state)
            if launch:
                assert_same(on_all(ranks, "whole_average")[0], average)
            for step in steps if launch < 3 else ():
                if step > launch:
                    break
                on_all(ranks, "train", step)
                on_all(ranks, "predict")
                state, average = (on_all(ranks, m)[0] for m in ("whole_state", "whole_average"))
    told = capfd.readouterr().err
    assert told.count("has no checkpoint of its last step") == 2
    assert "resumed at 3 ranks, from 2" in told
    assert "its ranks differed in rows;" in told
    assert cli("verify", run_dir).returncode == 0


def test_each_rank_saves_its_own_shards_and_what_is_replicated_once(cluster, run_dir):
    with raykeep.start(run_dir) as run:
        group = learners(2)
        steps = run.steps(2)
        on_all(group, "to", torch.float64)
        for step in steps:
            on_all(group, "train", step)
        on_all(group, "train", 2)
        predicted, state = on_all(group, "predict"), on_all(group, "whole_state")[0]
        assert run.checkpoint()

        newest = max((run_dir / "actors/learner/checkpoints").iterdir())
        first, second = (read_manifest(part).arrays for part in sorted(newest.glob("rank-*")))
        assert [part["model.0.weight"].shape for part in (first, second)] == [(151, 7), (150, 7)]
        assert ("table" in first, "table" in second) == (True, False)

        # One rank's damage takes both back to an earlier checkpoint.
        shard = max(newest.glob("rank-00001/*.safetensors"), key=lambda path: path.stat().st_size)
        for damaged in (False, True):
            if damaged:
                shard.write_bytes(shard.read_bytes()[:-64] + bytes(64))
            kill_actor(run_dir, "learner/0")
            assert on_all(group, "predict") == predicted
            assert_same(on_all(group, "whole_state")[1], state)
        assert not newest.exists()

        (version,) = set(on_all(group, "publish"))
        assert_same(list(version.load({}).values()), state[:4])


@pytest.mark.parametrize(
    ("options", "size", "words"),
    [
        ({}, 0, "size must be a whole number from 1"),
        ({"num_gpus": 0.5}, 2, "asks for 0.5 GPU, but the cluster has 0"),
        ({"num_cpus": 1}, 1000, "the actors ask for 1000 CPU"),
        ({"scheduling_strategy": "PACKED"}, 2, '"SPREAD", a placement group'),
    ],
)
def test_a_group_that_cannot_be_is_refused(cluster, run_dir, options, size, words):
    with raykeep.start(run_dir), pytest.raises(raykeep.RaykeepError, match=words):
        Learner.options(**options).group(size)
