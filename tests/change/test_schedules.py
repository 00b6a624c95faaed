"""After a new rate or length, a schedule goes on as if it had always had that."""

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

import raykeep
from tests.support.local_job import LocalJob


def warm_then_cosine(optimizer, length):
    parts = (
        schedulers.LinearLR(optimizer, 0.1, total_iters=4),
        schedulers.CosineAnnealingLR(optimizer, length),
    )
    return schedulers.SequentialLR(optimizer, list(parts), [4])


def of_transformers(optimizer, length):
    from transformers import get_linear_schedule_with_warmup

    return get_linear_schedule_with_warmup(optimizer, 2, length)


def one_cycle(optimizer, length):
    return schedulers.OneCycleLR(optimizer, optimizer.defaults["lr"], total_steps=length)


SCHEDULES = {
    "closure": lambda optimizer, length: schedulers.LambdaLR(optimizer, lambda n: n / length),
    "steps": lambda optimizer, length: schedulers.StepLR(optimizer, 2),
    "plateau": lambda optimizer, length: schedulers.ReduceLROnPlateau(optimizer, patience=0),
    "sequential": warm_then_cosine,
    "one cycle": one_cycle,
    "transformers": of_transformers,
}


class Trainer(raykeep.KeptActor):
    def __init__(self, kind, rate, length):
        self.weight = torch.nn.Parameter(torch.ones(2))
        self.optimizer = torch.optim.AdamW([self.weight], rate, weight_decay=rate)
        self.schedule = SCHEDULES[kind](self.optimizer, length)

    def step(self):
        group = dict(self.optimizer.param_groups[0])
        self.weight.grad = torch.ones(2)
        self.optimizer.step()
        self.schedule.step(*[1.0] * isinstance(self.schedule, schedulers.ReduceLROnPlateau))
        return group["lr"], group["weight_decay"]


class Idle(raykeep.KeptActor):
    pass


def in_an_actor(run_dir, steps, **settings):
    with LocalJob(run_dir, Trainer, *settings.values()) as job:
        for step in range(job.begin(), steps):
            assert job.kill() == "identical"
            yield job.call("step")
            job.commit(step)


def in_the_driver(run_dir, steps, **settings):
    with LocalJob(run_dir, Idle, config=settings) as job:
        trainer = Trainer(**settings)
        for step in range(job.begin(optimizer=trainer.optimizer, schedule=trainer.schedule), steps):
            yield trainer.step()
            job.commit(step)


def kinds(*names):
    return [pytest.param(n, marks=[pytest.mark.long] * (n != "sequential")) for n in names]


def undisturbed(**settings):
    trainer = Trainer(**settings)
    return [pytest.approx(trainer.step()) for _ in range(7)]


@pytest.mark.parametrize("train", [in_an_actor, in_the_driver])
@pytest.mark.parametrize("kind", kinds(*SCHEDULES))
def test_a_new_rate(run_dir, train, kind):
    list(train(run_dir, 3, kind=kind, rate=0.1, length=10))
    new = {"kind": kind, "rate": 0.4, "length": 10}
    assert list(train(run_dir, 7, **new)) == undisturbed(**new)[3:]


@pytest.mark.parametrize("train", [in_an_actor, in_the_driver])
@pytest.mark.parametrize("kind", kinds("closure", "sequential", "one cycle", "transformers"))
def test_a_new_length(run_dir, train, kind):
    list(train(run_dir, 3, kind=kind, rate=0.1, length=10))
    new = {"kind": kind, "rate": 0.1, "length": 20}
    assert list(train(run_dir, 7, **new))[1:] == undisturbed(**new)[4:]
