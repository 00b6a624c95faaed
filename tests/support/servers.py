"""A small server, and a group that trains weights for it."""

import asyncio
import os
import random
import socket
from datetime import timedelta

import ray
import torch
import torch.distributed as dist

import raykeep


class Engine(raykeep.KeptActor):
    """It answers with the weights that it has. Each call leaves a line in the file `calls`."""

    def __init__(self, faults):
        self.faults, self.weights, self.adapters = faults, None, {}
        self.queue, self.running = asyncio.Queue(), asyncio.Event()
        self.running.set()

    def _note(self, text):
        with (self.faults.folder / "calls").open("a") as file:
            print(text, file=file)
        self.faults.trip(text)

    @raykeep.setup
    async def launch(self, name):
        self._note(f"launch-{name}")
        self.name = name

    @raykeep.latest
    async def load(self, weights):
        self._note(f"load-{weights}")
        self.weights = weights

    @raykeep.latest
    def load_version(self, version):
        self.weights = version.load({})["weights"].item()

    @raykeep.latest(key="name")
    def load_adapter(self, name, value):
        self.adapters[name] = value

    @raykeep.latest
    async def pause(self):
        self.running.clear()

    @raykeep.latest
    async def resume(self):
        self.running.set()

    async def generate(self, prompt):
        self._note(f"generate-{prompt}")
        await self.running.wait()
        return prompt, self.weights

    async def get(self):
        return await self.queue.get()

    async def put(self, item):
        self.queue.put_nowait(item)

    async def tokens(self, count, seed=0):
        draw = random.Random(seed)
        for n in range(count):
            self.faults.trip(f"token-{n}")
            yield draw.random()
            await asyncio.sleep(0.05)

    def fail(self):
        raise KeyError("no such request")

    def pid(self):
        return os.getpid()

    def make_way(self):
        self._note("make-way")
        self.weights = None

    def set_weights(self, weights):
        self._note(f"set-{weights}")
        self.weights = weights

    @raykeep.setup
    def join(self, port):
        self.group = _group(port, 1)

    def receive(self):
        self.faults.trip("before-receive")
        self.group.broadcast(weights := torch.zeros(()), 0).wait()
        self.set_weights(weights.item())


def _group(port, rank):
    """A process group of two that is apart from the default one, as trainers make for vLLM."""
    store = dist.TCPStore("127.0.0.1", port, 2, rank == 0, timedelta(seconds=200))
    return dist.ProcessGroupGloo(store, rank, 2)


class Trainer(raykeep.KeptActor):
    """It sends its weights through a process group, or else as an argument."""

    transient = ("faults", "group")

    def __init__(self, faults, engine, *, broadcasts):
        self.faults, self.engine, self.group = faults.of(dist.get_rank()), engine, None
        self.weights = torch.zeros(())
        if broadcasts and dist.get_rank() == 0:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            joined = engine.join.remote(port)
            self.group = _group(port, 0)
            ray.get(joined)

    def train(self, step):
        self.faults.trip(f"train-{step}")
        self.weights += 0.5

    @raykeep.push
    def push(self):
        dist.all_reduce(whole := self.weights.clone())
        if self.group is not None:
            received = self.engine.receive.remote()
            self.faults.trip(f"sending-{whole.item()}")
            self.group.broadcast(whole, 0).wait()
            ray.get(received)
        elif dist.get_rank() == 0:
            ray.get(self.engine.set_weights.remote(whole.item()))
        self.faults.trip(f"pushed-{whole.item()}")


def server(faults, name="engine"):
    return Engine.options(name=name, recovery="restart").remote(faults)


def calls_of(faults, prefix):
    lines = (faults.folder / "calls").read_text().split()
    return [line.removeprefix(prefix) for line in lines if line.startswith(prefix)]
