"""Published versions do not pile up, and each recovery still finds those that it needs."""

import os

import numpy
import pytest
import ray

import raykeep
from raykeep.store import snapshots
from raykeep.store.folder import RunFolder
from tests.support.runs import cli, incidents, kill_actor

SIZE = 1 << 14


class Policy(raykeep.KeptActor):
    def __init__(self):
        self.weights = numpy.zeros(SIZE)

    def train(self):
        self.weights += 1
        return raykeep.publish({"weights": self.weights})


class Reader(raykeep.KeptActor):
    def __init__(self, ballast=0):
        self.weights, self.ballast, self.seen = numpy.zeros(SIZE), numpy.ones(ballast), []

    def load(self, version):
        version.load({"weights": self.weights})

    @raykeep.latest
    def load_latest(self, version):
        self.load(version)

    def use(self):
        self.seen.append(int(self.weights[0]))
        return self.seen


def play(run_dir, steps, make_readers, at_step=lambda run, step: None):
    """Returns the most versions that were stored at once, and what each reader has seen."""
    most = 0
    with raykeep.start(run_dir) as run:
        policy, readers = Policy.options(name="policy").remote(), make_readers()
        for step in run.steps(steps, progress=False):
            version = ray.get(policy.train.remote())
            for reader, method in readers:
                getattr(reader, method).remote(version)
            at_step(run, step)
            seen = [ray.get(reader.use.remote()) for reader, _ in readers]
            most = max(most, len(os.listdir(run_dir / "versions")))
    return most, seen


def lone_readers():
    return [(Reader.options(name=each).remote(), each) for each in ("load", "load_latest")]


def test_few_versions_are_stored_and_deaths_and_a_rollback_find_theirs(cluster, run_dir):
    def disturb(run, step):
        if step == 7:
            run.snapshot("early")
        if step == 16:
            kill_actor(run_dir, "load")
            kill_actor(run_dir, "load_latest")

    most, seen = play(run_dir, 20, lone_readers, disturb)
    assert seen == [[*range(1, 21)]] * 2
    assert most <= 12
    assert incidents(run_dir, "check") == ["identical"] * 2
    assert max(len(each.versions) for each in snapshots.whole(RunFolder(run_dir))) == 2

    assert cli("rollback", run_dir, "--step", "early").returncode == 0
    assert play(run_dir, 9, lone_readers)[1] == [[*range(1, 10)]] * 2
    assert cli("verify", run_dir).returncode == 0


@pytest.mark.long
@pytest.mark.parametrize(
    "make_reader",
    [
        lambda: Reader.group(2),
        lambda: Reader.options(recovery="restart").remote(),
        lambda: Reader.remote(ballast=4 * SIZE),
    ],
    ids=["group", "server", "large"],
)
def test_every_kind_of_reader_lets_versions_go(cluster, run_dir, make_reader):
    most, _ = play(run_dir, 40, lambda: [(make_reader(), "load_latest")])
    assert most <= 12
