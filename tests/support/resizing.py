"""Plain torch processes that train under FSDP1, save, and load at another number of ranks."""

import copy
import multiprocessing.connection
import pickle
import traceback
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

from raykeep.actor.saving import checkpoint_format
from raykeep.checkpoint.commit import WriteOptions
from raykeep.checkpoint.joint import write_and_commit
from raykeep.checkpoint.reader import Checkpoint
from raykeep.distributed.coordinator import StoreCoordinator
from raykeep.errors import Refused
from raykeep.replay.state import ReplayState
from raykeep.state import restore
from raykeep.state.blocks import LoadedBlocks
from raykeep.state.capture import capture
from raykeep.state.live_objects import LiveObjects

BUDGET = 1 << 20


class Net(nn.Module):
    """Its sizes do not divide by the number of ranks, and of four the last has none of `gate`."""

    def __init__(self, width):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 5), nn.Linear(5, 11)
        self.head.weight = self.embed.weight
        self.block = nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 5))
        self.gate = nn.PReLU(5)
        self.register_buffer("scale", torch.rand(5))

    def forward(self, ids):
        return self.head(self.gate(self.block(self.embed(ids) * self.scale)))


class Trainer:
    """Every rank sees the same batch, so the gradients do not depend on the number of ranks."""

    def __init__(self, seed, *, optimizer="AdamW", frozen=(), shard_size=0, width=7, **options):
        torch.manual_seed(seed)
        net, size = Net(width).double(), dist.get_world_size()
        for name, each in net.named_parameters():
            each.requires_grad_(not name.startswith(frozen))
        if 0 < shard_size < size and not size % shard_size:
            mesh = init_device_mesh("cpu", (size // shard_size, shard_size), mesh_dim_names="ab")
            options |= {"device_mesh": mesh, "sharding_strategy": ShardingStrategy.HYBRID_SHARD}
        self.model = self.wrapped(net, options)
        self.optimizer = getattr(torch.optim, optimizer)(self.trained(), lr=1e-2)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)
        self.batches = 0

    def wrapped(self, net, options):
        policy = fsdp.wrap.ModuleWrapPolicy({nn.Sequential, nn.PReLU})
        on_the_cpu = {"device_id": torch.device("cpu"), "auto_wrap_policy": policy}
        return FullyShardedDataParallel(net, **on_the_cpu | options)

    def trained(self):
        return self.model.parameters()

    def backward(self, seed):
        ids = torch.randint(11, (4,), generator=torch.Generator().manual_seed(seed))
        (self.model(ids) - 1).square().mean().backward()

    def train(self):
        """It steps after every second batch, so an odd one leaves gradients."""
        self.batches += 1
        self.backward(self.batches)
        if not self.batches % 2:
            self.optimizer.step()
            self.schedule.step()
            self.optimizer.zero_grad()

    def moments(self):
        """With `use_orig_params` on a CPU, torch's own gather returns one moment for both."""
        model, state = self.model, self.optimizer.state
        if not model._use_orig_params:
            return FullyShardedDataParallel.optim_state_dict(model, self.optimizer)["state"]
        ranks = [
            {name: state[p] for name, p in model.named_parameters() if p.numel() and p in state}
        ]
        if model.sharding_strategy != ShardingStrategy.NO_SHARD:
            own, ranks = ranks[0], [None] * model.world_size
            dist.all_gather_object(ranks, own, model.process_group)
        found = {}
        for name in {name for rank in ranks for name in rank}:
            parts = [rank[name] for rank in ranks if name in rank]
            found[name] = {entry: joined([each[entry] for each in parts]) for entry in parts[0]}
        return found

    def whole(self):
        """Return the state as torch gathers it."""
        moments = self.moments()
        with self.model.summon_full_params(self.model):
            weights = {name: each.detach().clone() for name, each in self.model.named_parameters()}
        found = {
            "weights": weights | {"scale": self.model.scale},
            "moments": {name: dict(sorted(moments[name].items())) for name in sorted(moments)},
            "schedule": (self.schedule.state_dict(), self.optimizer.param_groups[0]["lr"]),
        }
        return copy.deepcopy(found)


def joined(parts):
    """Of a scalar, such as a step count, return every value that a rank has."""
    whole = torch.cat([each.flatten() for each in parts])
    return whole if parts[0].dim() else whole.unique()


def _save(actor, live_objects, coordinator, path):
    part = checkpoint_format.to_part(ReplayState(True), capture(actor, live_objects), 0, {})
    draft = path.with_name(f"{path.name}.draft")
    commit = partial(lambda: bool(draft.rename(path)))
    write_and_commit(coordinator, draft, part, {}, BUDGET, WriteOptions(durable=False), commit)


def _load(actor, live_objects, coordinator, path, old_size):
    opened = Checkpoint(path, coordinator.rank % old_size, whole=True)
    _, skeleton = checkpoint_format.read_replay_state(opened, BUDGET, is_rank=True)
    read = partial(LoadedBlocks, live_objects, opened, BUDGET, resized=old_size != coordinator.size)
    blocks = coordinator.on_each_rank(partial(read, settle_files=lambda _: set()))
    coordinator.on_each_rank(partial(restore.restore, actor, blocks, skeleton))


def _launch(folder, number, sizes, ways, batches, coordinator):
    """Load what the launch before has saved, train, and save. A refusal is the way's result."""
    results = {}
    for name, build in ways.items():
        actor, live_objects = build(number), LiveObjects(hold=False)
        live_objects.add_new(actor, {}, {})
        try:
            if number:
                path = folder / f"{name}-{number - 1}"
                _load(actor, live_objects, coordinator, path, sizes[number - 1])
        except Refused as error:
            results[name] = str(error)
            continue
        loaded = actor.whole() if number else None
        for _ in range(batches):
            actor.train()
        _save(actor, live_objects, coordinator, folder / f"{name}-{number}")
        results[name] = loaded, actor.whole()
    return results


def _rank(folder, rank, sizes, ways, batches):
    torch.set_num_threads(1)
    try:
        for number, size in ((n, size) for n, size in enumerate(sizes) if rank < size):
            store = dist.FileStore(str(folder / f"store-{number}"), -1)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
            coordinator = StoreCoordinator(partial(dist.PrefixStore, "", store), rank, size)
            results = _launch(folder, number, sizes, ways, batches, coordinator)
            (folder / f"results-{number}-{rank}").write_bytes(pickle.dumps(results))
            dist.barrier()
            dist.destroy_process_group()
    except BaseException:
        traceback.print_exc()
        raise SystemExit(1) from None


def launches(folder: Path, sizes, ways, batches=3, preload=()):
    """Return, for each launch, each way's whole state as it was loaded and as it was saved.

    The ranks are forked from a server, which has the environment and `preload` of the first call.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo", *preload])
    folder.mkdir(exist_ok=True)
    arguments = [(folder, rank, sizes, ways, batches) for rank in range(max(sizes))]
    ranks = [context.Process(target=_rank, args=each) for each in arguments]
    try:
        for each in ranks:
            each.start()
        waiting = {each.sentinel: each for each in ranks}
        while waiting:
            ended = multiprocessing.connection.wait(waiting, timeout=180)
            assert ended
            for each in map(waiting.pop, ended):
                each.join()
                assert each.exitcode == 0
    finally:
        for each in ranks:
            each.kill()
    return [pickle.loads((folder / f"results-{n}-0").read_bytes()) for n in range(len(sizes))]
