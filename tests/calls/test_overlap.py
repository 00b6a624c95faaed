"""`async` calls on real Ray: what overlapping ones change, and the warning if they cannot."""

import asyncio
import os
import signal
from contextlib import nullcontext
from pathlib import Path

import numpy
import pytest
import ray

import raykeep
from raykeep.store.folder import RunFolder
from raykeep.store.warnings import read_warnings
from tests.support.faults import wait_for


async def until(path: Path):
    while not path.exists():
        await asyncio.sleep(0.005)


class Rollout(raykeep.KeptActor):
    def __init__(self):
        self.generator, self.cursor = numpy.random.RandomState(0), 0
        self.inside, self.rows = 0, iter(list(range(99)))

    @raykeep.readonly
    async def sample(self, begun=None, go=None, from_rows=False):
        self.inside, self.cursor = self.inside + 1, self.cursor + 1
        found = next(self.rows) + 1 if from_rows else self.cursor, self.generator.rand(400)[-1]
        if begun:
            begun.touch()
        await (until(go) if go else asyncio.sleep(0.02))
        self.inside -= 1
        return found

    @raykeep.readonly
    async def sample_after(self, go):
        await until(go)
        return await self.sample()

    @raykeep.readonly
    def hold_for(self, seconds):
        from raykeep.actor.running import overlap

        overlap._LONGEST_HOLD = seconds

    @raykeep.readonly
    def process(self):
        return os.getpid(), self.inside


def undisturbed(calls):
    generator = numpy.random.RandomState(0)
    return [(n + 1, generator.rand(400)[-1]) for n in range(calls)]


@pytest.mark.parametrize("from_rows", [False, True])
def test_overlapping_calls_change_the_state_once_each(cluster, run_dir, tmp_path, from_rows):
    begun, go = tmp_path / "begun", tmp_path / "go"
    with raykeep.start(run_dir):
        rollout = Rollout.remote()
        ray.get(rollout.hold_for.remote(3600))
        found = ray.get([rollout.sample.remote(from_rows=from_rows) for _ in range(4)])
        refs = [
            rollout.sample.remote(None, go, from_rows),
            rollout.sample.remote(begun, None, from_rows),
        ]
        wait_for(begun.exists, "both calls")
        os.kill(ray.get(rollout.process.remote())[0], signal.SIGKILL)
        go.touch()
        found += [*ray.get(refs), ray.get(rollout.sample.remote(from_rows=from_rows))]
        assert (found, ray.get(rollout.process.remote())[1]) == (undisturbed(7), 0)


def test_a_call_that_has_changed_nothing_yet_holds_no_reply_back(cluster, run_dir, tmp_path):
    with raykeep.start(run_dir):
        rollout = Rollout.remote()
        ray.get(rollout.hold_for.remote(3600))
        waiting = rollout.sample_after.remote(tmp_path / "go")
        found = ray.get([rollout.sample.remote() for _ in range(3)])
        os.kill(ray.get(rollout.process.remote())[0], signal.SIGKILL)
        (tmp_path / "go").touch()
        assert [*found, ray.get(waiting)] == undisturbed(4)


@pytest.mark.parametrize("dies", [False, True])
def test_a_call_that_outlasts_a_hold_never_changes_the_state_twice(
    cluster, run_dir, tmp_path, dies
):
    lost = pytest.raises(raykeep.ActorLost, match=r"calls of sample had changed .*cursor")
    with lost if dies else nullcontext(), raykeep.start(run_dir):
        rollout = Rollout.remote()
        ray.get(rollout.hold_for.remote(0.05))
        waiting = rollout.sample.remote(None, tmp_path / "go")
        second = ray.get(rollout.sample.remote())
        if dies:
            os.kill(ray.get(rollout.process.remote())[0], signal.SIGKILL)
        (tmp_path / "go").touch()
        first = ray.get(waiting)
        os.kill(ray.get(rollout.process.remote())[0], signal.SIGKILL)
        assert [first, second, ray.get(rollout.sample.remote())] == undisturbed(3)


class Reward(raykeep.KeptActor):
    transient = ("inside", "most")

    def __init__(self):
        self.inside = self.most = 0

    async def score(self, go):
        self.inside += 1
        self.most = max(self.most, self.inside)
        while self.most < 3 and not go.exists():
            await asyncio.sleep(0.005)
        self.inside -= 1
        return self.most

    @raykeep.readonly
    async def score_readonly(self, go):
        return await self.score(go)

    async def never_waits(self):
        return sum(range(200_000))

    async def nap(self):
        await asyncio.sleep(0.02)


def warnings(run_dir):
    return [each for each in read_warnings(RunFolder(run_dir)) if "async" in each.text]


def test_a_method_that_runs_alone_says_so_once_while_it_still_waits(
    cluster, run_dir, tmp_path, capfd
):
    with raykeep.start(run_dir):
        reward, serial = Reward.remote(), Reward.options(max_concurrency=1).remote()
        ray.get(reward.nap.remote()), ray.get(reward.nap.remote())
        ray.get([each.remote() for each in (reward.never_waits, serial.nap) for _ in range(3)])
        assert not warnings(run_dir)
        refs = [reward.score.remote(tmp_path / "go") for _ in range(3)]
        said = wait_for(lambda: "".join(capfd.readouterr()).partition("warning: ")[2], "a notice")
        (tmp_path / "go").touch()
        assert ray.get(refs) == [1] * 3
    assert said.startswith("Reward: score is async, but runs one call at a time")
    assert "@raykeep.readonly" in said
    assert 'recovery="restart"' in said
    assert [each.kind for each in warnings(run_dir)] == ["runs_alone"]


def test_both_ways_out_overlap(cluster, run_dir, tmp_path):
    with raykeep.start(run_dir):
        kept, server = Reward.remote(), Reward.options(recovery="restart").remote()
        for method in (kept.score_readonly, server.score):
            assert ray.get([method.remote(tmp_path / "never") for _ in range(3)]) == [3] * 3
    assert not warnings(run_dir)
