"""State on a device: the staged save, and the generators through a kill."""

import pytest
import ray
import torch

import raykeep
from raykeep import checkpoint
from raykeep.checkpoint import tensors
from raykeep.checkpoint.staging import MIB, Buffer, buffer_size
from tests.support.runs import incidents, kill_actor
from tests.support.states import assert_same


def on_the_host(state):
    return {name: each.cpu() for name, each in state.items()}


@pytest.mark.parametrize("budget", ["1MiB", "256MiB"])
def test_a_staged_save_has_what_the_device_has_yet_to_compute(tmp_path, device, budget):
    matrix = torch.randn(2048, 2048, device=device)
    state = {
        "whole": matrix,
        "turned": matrix.T[::2],
        "half": matrix.bfloat16(),
        "one": matrix.sum(),
    }
    for _ in range(200 if device == "cuda" else 1):
        matrix.add_(1)
    checkpoint.save(state, tmp_path / "saved", budget)
    loaded = {name: torch.zeros_like(each) for name, each in state.items()}
    checkpoint.load(loaded, tmp_path / "saved", budget)
    assert_same(on_the_host(loaded), on_the_host(state))


def test_staging_grows_with_the_budget():
    sizes = [buffer_size(budget * MIB, 4) // MIB for budget in (4, 64, 1024)]
    assert (sizes, buffer_size(1024 * MIB, 4, for_a_device=True)) == ([1, 4, 64], 256 * MIB)


@pytest.mark.gpu
def test_a_refusal_to_pin_does_not_fail_the_next_kernel():
    buffer, device = Buffer(4 * MIB), torch.device("cuda", 0)
    tensors._pin(buffer, device)
    assert not tensors._call_cuda(device, "cudaHostRegister", buffer.address, buffer.size, 1)
    assert (torch.ones(3, device=device) * 2).sum().item() == 6
    buffer.close()


class Noisy(raykeep.KeptActor):
    def __init__(self, device):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Dropout()).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.own = torch.Generator(device).manual_seed(1)

    def train(self):
        batch = torch.randn(8, 64, generator=self.own, device=self.own.device)
        self.optimizer.zero_grad()
        (loss := self.model(batch).square().mean()).backward()
        self.optimizer.step()
        return loss.item()

    @raykeep.readonly
    def sample(self):
        return torch.rand(2, device=self.own.device).tolist()


def test_generators_on_a_device_go_on_through_kills_and_a_resume(cluster, tmp_path, device):
    def losses(folder, steps, kills=()):
        found = []
        with raykeep.start(folder) as run:
            options = {"name": "noisy", "num_gpus": 0.5 * (device == "cuda")}
            actor = Noisy.options(**options).remote(device)
            for step in run.steps(steps):
                if step == 3:
                    run.checkpoint()
                found += ray.get([actor.train.remote(), actor.sample.remote()])
                if step in kills:
                    kill_actor(folder, "noisy")
        return found

    killed = losses(tmp_path / "killed", 6, kills=(1, 4)) + losses(tmp_path / "killed", 8)
    assert killed == losses(tmp_path / "calm", 8)
    assert incidents(tmp_path / "killed", "check") == ["identical"] * 2
