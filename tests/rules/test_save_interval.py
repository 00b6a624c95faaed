import itertools

import pytest
import torch

from raykeep.checkpoint import commit, reuse
from raykeep.checkpoint.tree import Flattened
from raykeep.rules.save_interval import Deaths, urgency
from raykeep.store.folder import RunFolder
from raykeep.store.incidents import Incident, write_incident
from raykeep.store.timings import add_step_time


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


def test_the_gap_follows_the_runs_last_deaths_and_this_actors_share_of_them(run_dir):
    (folder := RunFolder(run_dir)).path.mkdir()
    add_step_time(folder, 1, 0, 1000, 1001)
    deaths = Deaths(folder, "policy")
    assert deaths.mean_gap(1100) == 1300
    victims = ["policy/1", "rollout", "policy2", "driver", "policy", "rollout", "rollout"]
    for n, actor in enumerate(victims):
        when = 9000 + 100 * n
        death = Incident(actor, 1, n, when, 0, 1, "", "killed", "", [], "", ended_launch=n == 3)
        write_incident(folder, death)
    deaths.refresh()
    assert [deaths.mean_gap(9600), deaths.mean_gap(13200)] == [200, 2000]


def test_finding_unchanged_tensors_is_linear_in_their_number(tmp_path):
    """Each of many tensors of one shape is compared only with those that begin as it does."""
    flat = Flattened([torch.full((4,), n % 500) for n in range(1000)])
    commit.write_checkpoint(tmp_path / "a", flat.sources, flat.layout(), 1 << 20)
    (alike,) = reuse._index([tmp_path / "a"]).values()
    assert [len(shards) for each in alike.values() for shards in each.values()] == [1] * 500
