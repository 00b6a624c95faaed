"""A weight backend on gloo for verl's `separate_async`, with the habits of its NCCL one.

It keeps its group from push to push, cannot use a group's name twice, and waits for a dead peer
for ever.
"""

import datetime
import os
import pickle
import threading

import ray
import torch
import torch.distributed as dist
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry

from tests.support.faults import Faults

faults = Faults(os.environ["FAULTS"])


@CheckpointEngineRegistry.register("gloo")
class Gloo(CheckpointEngine):
    def __init__(self, bucket_size, is_master=False):
        self.group_name, self.group = "default", None

    def prepare(self):
        return None

    @classmethod
    def build_topology(cls, senders, receivers, metadata):
        size = 1 + receivers
        ours = {"rank": [0] + [-1] * (senders - 1), "size": [size] * senders}
        ours["method"] = ["init_process_group"] * senders  # as NIXL's does
        return ours, {"rank": list(range(1, size)), "size": [size] * receivers}

    def init_process_group(self, rank, size):
        self.rank = rank
        if rank >= 0 and self.group is None:
            session = ray.get_runtime_context().namespace
            path = faults.folder / f"group-{session}-{self.group_name}"
            path.with_name(f"{path.name}-{rank}").touch(exist_ok=False)
            store, timeout = dist.FileStore(str(path), -1), datetime.timedelta(hours=1)
            self.group = dist.ProcessGroupGloo(store, rank, size, timeout)

    def finalize(self): ...

    def _broadcast(self, tensor):
        try:
            self.group.broadcast(tensor, 0).wait()
        except RuntimeError:
            threading.Event().wait()
        return tensor

    async def send_weights(self, weights, global_steps=None):
        whole = {name: each.detach().clone() for name, each in weights}
        faults.of(dist.get_rank()).trip(f"send-{global_steps}")
        if self.rank == 0:
            data = torch.frombuffer(bytearray(pickle.dumps(whole)), dtype=torch.uint8)
            self._broadcast(torch.tensor([len(data)]))
            self._broadcast(data)

    async def receive_weights(self, global_steps=None):
        faults.of(f"receiver-{os.environ['RANK']}").trip(f"receive-{global_steps}")
        size = int(self._broadcast(torch.tensor([0])))
        data = self._broadcast(torch.empty(size, dtype=torch.uint8))
        for each in pickle.loads(data.numpy().tobytes()).items():
            yield each
