"""Every way to talk to a peer, for code that catches whatever goes wrong in it.

Each entry builds what it needs on both ranks, and returns the function that talks.
"""

import time
from datetime import timedelta

import torch
import torch.distributed as dist


def _sum(finish, **options):
    def talk():
        finish(dist.all_reduce(total := torch.ones(()), async_op=True, **options))
        return total.item()

    return talk


def _poll(work):
    while not work.is_completed():
        time.sleep(0.005)


def _wait_in_turns(work):
    while True:
        try:
            return work.wait(timedelta(milliseconds=5))
        except RuntimeError:
            continue


def _send_and_receive():
    peer, value = 1 - dist.get_rank(), torch.zeros(())
    received = dist.irecv(value, peer)
    dist.send(torch.full((), 2.0), peer)
    received.wait()
    return value.item()


def _gather_objects():
    dist.all_gather_object(both := [0, 0], 1)
    return sum(both)


def _data_parallel(model):
    model = torch.nn.parallel.DistributedDataParallel(model)
    return lambda: model(torch.ones(2, 2)).sum().backward() or 2


def _sharded():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    part = DTensor.from_local(torch.ones(1), init_device_mesh("cpu", (2,)), [Shard(0)])
    return lambda: part.full_tensor().sum().item()


def _compiled():
    from torch.distributed._functional_collectives import all_reduce

    total = torch.compile(lambda x: all_reduce(x, "sum", dist.group.WORLD) * 1, backend="aot_eager")
    total(torch.ones(()))
    return lambda: total(torch.ones(())).item()


def _through_a_store():
    """Rank 1 serves it, as rank 0 does the store at which `publish` has the ranks agree."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    dist.all_gather_object(ports := [0, 0], server.port)
    client = dist.TCPStore("127.0.0.1", ports[1])
    keys = iter("ab")

    def talk(server=server):
        client.set(f"{(key := next(keys))}{dist.get_rank()}", "1")
        return sum(map(int, client.multi_get([f"{key}0", f"{key}1"])))

    return talk


WAYS = {
    "store": _through_a_store,
    "barrier": lambda: lambda: dist.barrier() or 2,
    "monitored barrier": lambda: lambda: dist.monitored_barrier(wait_all_ranks=True) or 2,
    "objects": lambda: _gather_objects,
    "send and recv": lambda: _send_and_receive,
    "work": lambda: _sum(lambda work: work.wait()),
    "future": lambda: _sum(lambda work: work.get_future().wait()),
    "polling": lambda: _sum(_poll),
    "short waits": lambda: _sum(_wait_in_turns),
    "subgroup": lambda: _sum(lambda work: work.wait(), group=dist.new_group([0, 1])),
    "DDP's gradients": lambda: _data_parallel(torch.nn.Linear(2, 2)),
    "DDP's buffers": lambda: _data_parallel(torch.nn.BatchNorm1d(2)),
    "DTensor": _sharded,
    "compiled": _compiled,
}
