"""Small actors for groups."""

import os

import torch
import torch.distributed as dist

import raykeep


def rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class Summer(raykeep.KeptActor):
    """Its total depends on every rank's calls and random numbers."""

    transient = ("faults",)

    def __init__(self, faults):
        self.rank, self.size = rank_and_size()
        self.faults = faults.of(self.rank)
        self.faults.hook()
        torch.manual_seed(self.rank)
        self.total = torch.zeros(())
        self.calls = 0

    def add(self, value, raise_on=None):
        self.calls += 1
        if raise_on in (self.rank, "all"):
            raise ValueError(f"rank {self.rank} dislikes {value}")
        part = torch.rand(()) + value
        self.faults.trip(f"before-collective-{value}")
        dist.all_reduce(part)
        self.faults.trip(f"after-collective-{value}")
        self.total = self.total * 0.5 + part
        return self.total.item()

    @raykeep.readonly
    def gather(self, tag):
        everyone = [None] * self.size
        dist.all_gather_object(everyone, (self.calls, self.total.item()))
        self.faults.trip(f"gathered-{tag}")
        return everyone

    @raykeep.readonly
    def count(self):
        return self.calls

    @raykeep.readonly
    def environment(self):
        names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]
        return [os.environ[name] for name in names], dist.get_backend()


class Learner(raykeep.KeptActor):
    """Sharded with FSDP when it has peers. Its sizes do not divide by 2 or by 3."""

    def __init__(self):
        self.rank, self.size = rank_and_size()
        torch.manual_seed(0)
        layers = torch.nn.Linear(7, 301), torch.nn.Tanh(), torch.nn.Linear(301, 1)
        self.model = torch.nn.Sequential(*layers)
        self.model.size = self.size
        if self.size > 1:
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.model[0])
            fully_shard(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.average = [torch.zeros_like(each) for each in self.model.parameters()]
        self.table = torch.zeros(1 << 20)  # the same on every rank
        self.rows = 0

    def train(self, step):
        batch = torch.randn(6, 7, generator=torch.Generator().manual_seed(step))
        own = batch[self.rank :: self.size].to(self.model[0].bias.dtype)
        self.optimizer.zero_grad()
        (self.model(own) - 1).square().mean().backward()
        self.optimizer.step()
        self.average = [
            a + p.detach() for a, p in zip(self.average, self.model.parameters(), strict=True)
        ]
        self.table += step
        self.rows += self.rank

    def to(self, dtype):
        self.model.to(dtype)

    def publish(self):
        return raykeep.publish(self.model)

    @raykeep.readonly
    def predict(self):
        with torch.no_grad():  # which leaves the root's parameters gathered
            return self.model(torch.ones(1, 7, dtype=self.model[0].bias.dtype)).item()

    @raykeep.readonly
    def place(self):
        return self.rank, self.size, self.model.size

    @raykeep.readonly
    def whole_state(self):
        weights = self.model.state_dict()
        moments = [value for state in self.optimizer.state.values() for value in state.values()]
        grads = [each.grad for each in self.model.parameters()]
        tensors = [*weights.values(), *moments, *grads, self.table[:3]]
        return [t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors]

    @raykeep.readonly
    def whole_average(self):
        return [t.full_tensor() if hasattr(t, "full_tensor") else t for t in self.average]
