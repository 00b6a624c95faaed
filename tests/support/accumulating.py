"""Ranks that hold gradients back from one call to the next, in each way that torch has."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import raykeep

# Whether each batch is synchronised. The optimizer steps after the last.
SYNCS = True, False, False, False, True


class Net(nn.Module):
    """Its sizes do not divide by the number of ranks, and only some batches reach `extra`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.extra, self.last = nn.Linear(5, 8), nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, batch, with_extra=True):
        hidden = self.first(batch).tanh()
        return self.last(hidden + self.extra(hidden) if with_extra else hidden)


class Way:
    def train(self, batch, turn):
        with self.holding(not SYNCS[turn]):
            with_extra = not self.skips_extra or turn < 3
            (loss := self.model(batch, with_extra).float().square().mean()).backward()
        if turn == len(SYNCS) - 1:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.item()

    def holding(self, holds):
        return self.model.no_sync() if holds else nullcontext()

    def weights(self):
        found = (each.detach() for each in self.optimizer.param_groups[0]["params"])
        return [getattr(each, "_local_tensor", each).tolist() for each in found]


class Fsdp2(Way):
    """It sets a flag only when that changes, so a later call depends on it."""

    def __init__(self, *, flags=("set_requires_gradient_sync",), mesh=None, mixed=False, **more):
        self.model, self.flags, self.holds = Net(), flags, False
        self.skips_extra = more.get("skips_extra", False)
        self.mesh = init_device_mesh("cpu", mesh or (dist.get_world_size(),), **_named(mesh))
        options = {"mesh": self.mesh}
        if more.get("splits_tensors"):
            from torch.distributed.tensor import parallel

            plan = {"extra": parallel.ColwiseParallel(), "last": parallel.RowwiseParallel()}
            plan["first"] = parallel.ColwiseParallel(output_layouts=dist.tensor.Replicate())
            self.model.forward = self._forward_in_parts
            parallel.parallelize_module(self.model, self.mesh["inner"], plan)
            options["mesh"] = self.mesh["outer"]
        if mixed:
            options["mp_policy"] = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for each in (self.model.first, self.model.extra, self.model):
            fsdp.fully_shard(each, **options)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.1)

    def _forward_in_parts(self, batch, _):
        return self.model.last(self.model.extra(self.model.first(batch).tanh()))

    def holding(self, holds):
        for name in self.flags if holds != self.holds else ():
            getattr(self.model, name)(not holds)
        self.holds = holds
        return nullcontext()


def _named(mesh):
    return {"mesh_dim_names": ("outer", "inner")} if mesh else {}


class Fsdp1(Way):
    skips_extra = False

    def __init__(self, **options):
        policy = fsdp.wrap.CustomPolicy(lambda each: getattr(each, "in_features", 0) == 8)
        self.model = fsdp.FullyShardedDataParallel(
            Net(), auto_wrap_policy=policy, device_id=torch.device("cpu"), **options
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.1)


class Ddp(Way):
    """It has a hook that fails if it is given no gradient."""

    def __init__(self, **options):
        self.model = nn.parallel.DistributedDataParallel(Net(), **options)
        self.model.module.extra.bias.register_hook(torch.neg)
        self.skips_extra = options.get("find_unused_parameters", False)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.1)


class Accumulator(raykeep.KeptActor):
    """`ways` has each trainer's class and options, by name."""

    transient = ("faults",)

    def __init__(self, ways, faults):
        self.faults = faults.of(dist.get_rank())
        self.faults.hook()
        self.ways = {name: cls(**options) for name, (cls, options) in ways.items()}

    def train(self, step, *, is_dear=False):
        if is_dear:
            self.faults.make_dear()
        turn, rank = step % len(SYNCS), dist.get_rank()
        found = {}
        for name, way in self.ways.items():
            seed = 8 * step + (rank // 2 if "tensor" in name else rank)
            batch = torch.randn(4, 5, generator=torch.Generator().manual_seed(seed))
            found[name] = way.train(batch, turn), turn == len(SYNCS) - 1 and way.weights()
        return found
