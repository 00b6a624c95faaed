"""Loops other than a plain count: a rollout that runs a step ahead, and epochs."""

import copy
import random

import pytest
import ray
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import raykeep
from raykeep.driver.variables import packing
from raykeep.driver.variables.loop_state import Epochs
from raykeep.state import rng
from tests.support.runs import kill_actor, metrics, status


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
def test_one_in_a_variable_is_kept(cluster, run_dir, passed_on):
    def launch(total):
        with raykeep.start(run_dir) as run:
            sampler = Sampler.remote()
            ahead = sampler.sample.remote()
            for step in run.steps(total, progress=False):
                run.log(version=ray.get(sampler.echo.remote(ahead) if passed_on else ahead))
                ahead = sampler.sample.remote()
                ray.get(sampler.load.remote(step + 1))

    launch(3)
    launch(5)
    assert [each["version"] for each in metrics(run_dir)] == [0, 0, 1, 2, 3]
    assert kinds(run_dir) == []


def test_a_ref_to_too_much_is_refused(cluster, run_dir, monkeypatch):
    def launch():
        with raykeep.start(run_dir) as run:
            count, ahead = 0, ray.put(b"")
            for _ in run.steps(2, progress=False):
                count, ahead = count + len(ray.get(ahead)) + 1, ray.put(bytes(2 << 20))

    monkeypatch.setattr(packing, "MOST_BYTES", 1 << 20)
    with pytest.raises(raykeep.RaykeepError, match=r"^ahead goes .* more than 1 MiB"):
        launch()


def test_an_iterator_that_calls_an_actor_is_refused(cluster, run_dir):
    with raykeep.start(run_dir) as run:
        sampler = Sampler.remote()
        rollouts = (sampler.sample.remote() for _ in range(3))
        with pytest.raises(raykeep.RaykeepError, match="iterator rollouts calls an actor"):
            [next(rollouts) for _ in run.steps(3, progress=False)]


@pytest.mark.parametrize("passed_on", [False, True], ids=["fetched", "passed on"])
def test_one_that_is_not_kept_is_reported_and_its_resume_refused(cluster, run_dir, passed_on):
    def launch(total):
        with raykeep.start(run_dir) as run:
            run.transient("ahead")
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


class Augmented(Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return index + torch.rand(())


class Shuffling:
    def __init__(self):
        self.random = random.Random(0)

    def __len__(self):
        return 4

    def __iter__(self):
        return iter(torch.tensor(self.random.sample(range(4), 4)))


PERSISTENT = {"num_workers": 1, "persistent_workers": True}
LOADERS = {
    "a list": lambda: [torch.tensor([n]) for n in range(4)],
    "shuffled": lambda: DataLoader(range(7), 2, shuffle=True),
    "own generator": lambda: DataLoader(range(7), 2, True, generator=torch.Generator()),
    "persistent workers": lambda: DataLoader(range(7), 2, True, **PERSISTENT),
    "random items": lambda: DataLoader(Augmented(), 2, shuffle=True),
    "random items in persistent workers": lambda: DataLoader(Augmented(), 2, True, **PERSISTENT),
    "a shuffle of its own": Shuffling,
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


def resumed_with(first, then, **options):
    (epochs := Epochs(first)).next()
    (resumed := Epochs(then, **options)).load_state_dict(epochs.state_dict())
    return resumed.next()[1]


def test_a_loader_that_comes_back_in_another_order_is_refused(capsys):
    one, other = DataLoader([1, 2, 3]), DataLoader([2, 1, 3])
    with pytest.raises(raykeep.RaykeepError, match="repeat some samples and drop others"):
        resumed_with(one, other)
    assert resumed_with(one, other, may_differ=True) == 1
    assert "may now have another order" in capsys.readouterr().err


def test_unseeded_noise_in_a_known_order_is_no_reason_to_refuse(capsys):
    noisy = DataLoader(range(3), collate_fn=lambda some: some[0] + random.SystemRandom().random())
    assert int(resumed_with(noisy, noisy)) == 1
    assert "The order is the same" in capsys.readouterr().err


def test_a_run_of_epochs_resumes_and_can_be_given_more(cluster, tmp_path):
    def launch(name, count, stop_in=None):
        torch.manual_seed(0)
        seen = []
        with raykeep.start(tmp_path / name) as run:
            for epoch, batch in run.epochs(LOADERS["shuffled"](), count, progress=False):
                if run.step == stop_in:
                    break
                seen.append((epoch, batch.tolist()))
        return seen

    assert launch("cut", 2, stop_in=5) + launch("cut", 2) + launch("cut", 3) == launch("calm", 3)
    with raykeep.start(tmp_path / "bad") as run, pytest.raises(raykeep.RaykeepError, match="len"):
        run.epochs(iter([1]), 2)
