import itertools
import time

import pytest
import torch

from raykeep.actor.save_interval import deaths_of, mean_gap, urgency
from raykeep.checkpoint import commit, reuse
from raykeep.checkpoint.tree import Flattened
from raykeep.store.folder import RunFolder
from raykeep.store.incidents import Incident, write_incident


def interval(cost, gap, replayed):
    """The seconds between saves, if `replayed` of each second would have to be done again."""
    return next(t for t in itertools.count(1) if urgency(replayed * t, t, cost, gap) >= 1)


@pytest.mark.parametrize(
    ("cost", "gap", "replayed"), [(2, 150, 0.6), (60, 86400, 0.3), (1, 900, 1)]
)
def test_no_other_interval_loses_less(cost, gap, replayed):
    losses = {t: cost / t + replayed * t / 2 / gap for t in range(1, 20000)}
    assert interval(cost, gap, replayed) == pytest.approx(min(losses, key=losses.get), abs=1)


def test_a_short_replay_is_never_worth_a_save():
    assert interval(0, 100, 0.1) == 20


def test_the_gap_follows_the_last_deaths_and_grows_while_none_comes():
    deaths = [-600, 5000, 5100, 5200]
    assert [mean_gap(deaths[:1], 0), mean_gap(deaths, 5300), mean_gap(deaths, 8000)] == [
        600,
        100,
        1000,
    ]


def test_only_the_deaths_after_which_this_actor_replays_count(run_dir):
    (folder := RunFolder(run_dir)).path.mkdir()
    for n, actor in enumerate(["policy/1", "rollout", "policy2", "driver", "policy"]):
        death = Incident(actor, 1, 0, n, 0, 1, "", "killed", "", [], "", ended_launch=n == 3)
        write_incident(folder, death)
    assert deaths_of(folder, "policy") == [pytest.approx(time.time() - 600, abs=30), 0, 3, 4]


def test_finding_unchanged_tensors_is_linear_in_their_number(tmp_path):
    """Each of many tensors of one shape is compared only with those that begin as it does."""
    flat = Flattened([torch.full((4,), n % 500) for n in range(1000)])
    commit.write_checkpoint(tmp_path / "a", flat.sources, flat.layout(), 1 << 20)
    (alike,) = reuse._index([tmp_path / "a"]).values()
    assert [len(shards) for each in alike.values() for shards in each.values()] == [1] * 500
