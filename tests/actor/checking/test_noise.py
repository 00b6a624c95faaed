"""A replay that does not match is judged on evidence. The job runs in this process."""

import itertools

import numpy
import pytest
import torch

import raykeep
from raykeep.actor.checking import fingerprinter
from raykeep.errors import Diverged
from tests.support import noisy
from tests.support.noisy import Bfloat16, Trainer


@pytest.fixture(autouse=True)
def seeded_noise(monkeypatch):
    """Each replay still draws other noise, as nothing keeps this generator."""
    monkeypatch.setattr(noisy, "FRESH", noisy.random.Random(0))


@pytest.mark.parametrize(
    "actor",
    [
        (Trainer, torch.optim.SGD, 1e-3),
        (Trainer, torch.optim.AdamW, 1e-3),
        (Bfloat16, torch.float32, 1e-2),
        (Bfloat16, torch.bfloat16, 1e-2),
    ],
    ids=["sgd", "adam", "autocast", "bfloat16 weights"],
)
def test_noise_costs_no_step_and_another_batch_is_no_noise(job_of, actor):
    job = job_of(*actor)
    for batch in range(1, 5):
        job.call("train", batch)
    assert job.kill() == "rounding"
    assert "by its kernels' noise alone, at most by " in job.recoveries[0][1]
    job.call("train", 5), job.commit(0)
    job = job_of(*actor)
    assert (job.step, job.resumed.check, job.resumed.steps_lost) == (1, "rounding", 0)
    job.call("train")
    with pytest.raises(Diverged, match=r"after train is replayed, model\."):
        job.kill()


RUNS = itertools.count()


class Spoilt(Trainer):
    """Beside its noisy model, one thing comes out wrong in each replay."""

    def __init__(self):
        super().__init__(torch.optim.AdamW, 1e-3)
        self.table, self.live = numpy.zeros((5000, 64), numpy.float32), []

    def spoil(self, what, first_run):
        self.train(1)
        self.table += 1
        if (replay := next(RUNS) - first_run) == 0:
            return
        weight = self.model[2].weight.data
        if what == "NaN":
            weight[3, 5] = float("nan")
        elif what == "infinity":
            self.table[77, 7] = float("inf")
        elif what == "one element, in the same way":
            self.table[77, 7] += 1e-3
        elif what == "one element, in another way":
            self.table[77, 7] += 0.1 * replay
        elif what == "one element, among noise":
            self.table += 1e-6 * torch.randn(64).numpy() * replay
            self.table[77, 7] += 0.5 * replay
        elif what == "a weight, in the same way":
            weight *= 1 + 1e-4
        elif what == "a weight, in another way":
            weight += 1e-3 * replay


@pytest.mark.parametrize(
    ("what", "name"),
    [
        ("NaN", "model.2.weight"),
        ("infinity", "table"),
        ("one element, in the same way", "table"),
        ("one element, in another way", "table"),
        ("one element, among noise", "table"),
        ("a weight, in the same way", "model.2.weight"),
        ("a weight, in another way", "model.2.weight"),
    ],
)
def test_no_tensor_is_excused_by_the_noise_of_others(job_of, what, name):
    (job := job_of(Spoilt)).call("spoil", what, next(RUNS) + 1)
    with pytest.raises(Diverged, match=f"after spoil is replayed, {name} differs"):
        job.kill()


class Drifting(raykeep.KeptActor):
    def __init__(self):
        self.weights = torch.ones(1000)

    def train(self, first_run):
        self.weights += 1 + 1e-6 * (next(RUNS) > first_run)


def test_two_replays_that_agree_show_an_impure_method_however_small_the_difference(job_of):
    (job := job_of(Drifting)).call("train", next(RUNS) + 1)
    with pytest.raises(Diverged, match=r"weights differs .* a second replay differs in the same"):
        job.kill()
    assert job.restarts == 1


def test_noise_in_calls_that_were_only_sampled_is_not_said_to_have_lost_no_step(
    job_of, monkeypatch
):
    job = job_of(Bfloat16, torch.float32, 1e-2)
    monkeypatch.setattr(fingerprinter.Fingerprinter, "add_digest", lambda *_: None)
    job.call("train", 1), job.call("train", 2)
    assert job.kill() is None
    assert job.recoveries[0][1].endswith("last 2 calls, and samples of it differ as noise would")
    job.call("train")
    with pytest.raises(Diverged, match=r"after train is replayed, model\."):
        job.kill()
