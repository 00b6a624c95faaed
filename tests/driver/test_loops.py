"""Loops other than a plain count: a rollout that runs a step ahead, and epochs."""

import copy

import pytest
import ray
import torch
from torch.utils.data import DataLoader, DistributedSampler

import raykeep
from raykeep.driver.loop_state import Epochs
from raykeep.state import rng
from tests.support.runs import kill_actor, status


class Sampler(raykeep.KeptActor):
    version = 0

    @raykeep.latest
    def load(self, version):
        self.version = version

    async def sample(self):
        return self.version

    def echo(self, value):
        return value


def kinds(run_dir):
    return [each["kind"] for each in status(run_dir)["warnings"]]


@pytest.mark.parametrize("recovery", ["replay", "restart"])
def test_a_held_rollout_outlasts_a_kill_and_a_resume(cluster, run_dir, recovery):
    def launch(total):
        seen = []
        with raykeep.start(run_dir) as run:
            sampler = Sampler.options(name="sampler", recovery=recovery).remote()
            ahead = run.hold("ahead", {"batch": [sampler.sample.remote()]})
            for step in run.steps(total, progress=False):
                seen.append(ray.get(ahead.value["batch"][0]))
                ray.get(sampler.load.remote(step + 1))
                ahead.value = {"batch": [sampler.sample.remote()]}
                if step == 1:
                    kill_actor(run_dir, "sampler")
        return seen

    assert launch(3) + launch(5) == [0, 1, 2, 3, 4]
    assert kinds(run_dir) == []


@pytest.mark.parametrize("passed_on", [False, True], ids=["fetched", "passed on"])
def test_one_in_a_variable_is_reported_and_its_resume_refused(cluster, run_dir, passed_on):
    def launch(total):
        with raykeep.start(run_dir) as run:
            sampler = Sampler.remote()
            ahead = sampler.sample.remote()
            for step in run.steps(total, progress=False):
                ray.get(sampler.echo.remote(ahead) if passed_on else ahead)
                ahead = sampler.sample.remote()
                ray.get(sampler.load.remote(step + 1))

    launch(3)
    assert kinds(run_dir) == ["carried_ref"]
    with pytest.raises(raykeep.RaykeepError, match=r"sample from before the loop.*run\.hold"):
        launch(5)
    assert status(run_dir)["step"] == 3


def test_a_ref_that_the_loop_only_reads_or_waits_for_is_no_mistake(cluster, run_dir):
    def launch(total):
        with raykeep.start(run_dir) as run:
            sampler = Sampler.remote()
            constant, loading = sampler.echo.remote(7), sampler.load.remote(0)
            for step in run.steps(total, progress=False):
                assert ray.get([sampler.echo.remote(constant), loading]) == [7, None]
                loading = sampler.load.remote(step)

    launch(2)
    launch(4)
    assert (status(run_dir)["step"], kinds(run_dir)) == (4, [])


def stateful(**options):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(range(7), 2, shuffle=True, **options)


LOADERS = {
    "a list": lambda: [torch.tensor([n]) for n in range(4)],
    "shuffled": lambda: DataLoader(range(7), 2, shuffle=True),
    "own generator": lambda: DataLoader(range(7), 2, True, generator=torch.Generator()),
    "set_epoch": lambda: DataLoader(range(7), 2, sampler=DistributedSampler(range(7), 1, 0)),
}
STATEFUL = {"stateful": stateful, "with workers": lambda: stateful(num_workers=1)}


@pytest.mark.parametrize(
    "make",
    [
        *(pytest.param(each, id=name) for name, each in LOADERS.items()),
        *(pytest.param(each, id=n, marks=pytest.mark.trainer) for n, each in STATEFUL.items()),
    ],
)
def test_epochs_go_on_from_any_step_with_the_same_batches_and_random_numbers(make):
    def step(epochs):
        epoch, batch = epochs.next()
        return epoch, batch.tolist(), torch.rand(()).item()

    def begin():
        torch.manual_seed(0)
        return Epochs(make())

    epochs, expected, marks = begin(), [], []
    for _ in range(12):
        expected.append(step(epochs))
        marks.append(copy.deepcopy((epochs.state_dict(), rng.capture())))
    assert [each[0] for each in expected] == [0] * 4 + [1] * 4 + [2] * 4
    for finished, (state, generators) in enumerate(marks[:8], 1):
        (epochs := begin()).load_state_dict(state)
        rng.restore(generators)
        assert [step(epochs) for _ in range(12 - finished)] == expected[finished:], finished


def test_a_run_of_epochs_resumes_and_can_be_given_more(cluster, tmp_path):
    def launch(name, count, stop_after=None):
        torch.manual_seed(0)
        seen = []
        with raykeep.start(tmp_path / name) as run:
            for epoch, batch in run.epochs(LOADERS["shuffled"](), count, progress=False):
                if len(seen) == stop_after:
                    break
                seen.append((epoch, batch.tolist()))
        return seen

    assert launch("cut", 2, stop_after=5) + launch("cut", 2) + launch("cut", 3) == launch("calm", 3)
    with raykeep.start(tmp_path / "bad") as run, pytest.raises(raykeep.RaykeepError, match="len"):
        run.epochs(iter([1]), 2)
