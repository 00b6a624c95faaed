"""A DDP communication hook's state is refused, as a new process lays its buckets out otherwise."""

import pytest
import ray
import torch
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power_sgd

import raykeep


class Compressing(raykeep.KeptActor):
    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(24, 24))
        state = power_sgd.PowerSGDState(None, start_powerSGD_iter=2)
        self.model.register_comm_hook(state, power_sgd.powerSGD_hook)

    def backward(self, step):
        self.model.zero_grad()
        batch = torch.randn(4, 24, generator=torch.Generator().manual_seed(step))
        self.model(batch).square().sum().backward()
        return self.model.module.weight.grad.tolist()


class StartingAnew(Compressing):
    transient = ("model._comm_hooks",)


def train(cls, path):
    with raykeep.start(path) as run:
        group = cls.group(2)
        return [ray.get(group.backward.remote(n)) for n in run.steps(3, progress=False)]


def test_powersgd_is_refused_in_the_first_step_with_a_line_that_works(cluster, tmp_path):
    with pytest.raises(raykeep.RaykeepError, match=r"transient = \('model._comm_hooks',\)"):
        train(Compressing, tmp_path / "refused")
    assert len(train(StartingAnew, tmp_path / "declared")) == 3
