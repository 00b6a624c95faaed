"""Actors that run out of GPU memory, lose a service or leak when a test says so."""

import asyncio
import os
import subprocess
import sys
from types import SimpleNamespace

import raykeep
from raykeep.actor.process import watchdog_client
from raykeep.util import gpu_memory, memory
from tests.support.actors import Tally

MIB = 1 << 20


def fail_if_armed(folder, point):
    """Raises once for each `POINT.oom.N` or `POINT.service.N`, and always for `POINT.down`."""
    if (folder / f"{point}.down").exists():
        raise RuntimeError("the judge failed") from ConnectionRefusedError(111, "refused")
    for path in sorted(folder.glob(f"{point}.*.*")):
        path.unlink()
        if ".oom." in path.name:
            raise RuntimeError(f"CUDA out of memory. Tried to allocate {os.getpid()} MiB")
        raise ConnectionRefusedError(111, "refused")


def arm(folder, point, kind, times=1):
    for n in range(times):
        (folder / f"{point}.{kind}.{n}").touch()


class Fragile(Tally):
    """It fails after it has changed its state, so a second try is right only in a new process."""

    def train(self, step):
        result = self.add(step)
        fail_if_armed(self.faults.folder, f"train-{step}")
        return result


class Judge(raykeep.KeptActor):
    def __init__(self, folder):
        self.folder = folder

    async def score(self, tag):
        fail_if_armed(self.folder, f"score-{tag}")
        return tag, os.getpid()

    async def swallow(self, tag):
        (result,) = await asyncio.gather(
            raykeep.retrying(lambda: self.score(tag)), return_exceptions=True
        )
        return result


class PretendGpu:
    """The part of `torch.cuda` that tells of memory. Sizes are in MiB."""

    def __init__(self, total=4000):
        self.total, self.held, self.cached, self.others, self.peak = total, 0, 0, 0, 0
        self.has_a_context = True

    def is_initialized(self):
        return self.has_a_context

    def device_count(self):
        return 2

    def max_memory_allocated(self, index):
        return 0 if index == 0 else max(self.peak, self.held) * MIB

    def memory_allocated(self, index):
        return self.held * MIB

    def memory_reserved(self, index):
        return (self.held + self.cached) * MIB

    def mem_get_info(self, index):
        assert (self.has_a_context, index) == (True, 1), "that would create a context"
        return (self.total - self.held - self.cached - self.others) * MIB, self.total * MIB

    def get_device_properties(self, index):
        return SimpleNamespace(uuid=f"GPU-{index}")

    def as_torch(self, _name):
        return SimpleNamespace(cuda=self)


class LeaksOnAGpu(Tally):
    transient = ("gpu",)

    def __init__(self, faults):
        super().__init__(faults)
        self.gpu = PretendGpu()
        gpu_memory.imported = self.gpu.as_torch

    def train(self, step, leaked=0, cached=0):
        self.gpu.held, self.gpu.cached = max(self.gpu.held, 500) + leaked, self.gpu.cached + cached
        assert self.gpu.held <= self.gpu.total, "it has run out"
        return self.add(step)


CHILD = (
    "import sys\nheld = []\nfor _ in sys.stdin: held.append(b'x' * (24 << 20)); print(flush=True)"
)


class LeakyServer(raykeep.KeptActor):
    """Its node has 600 MiB for it to grow into, itself or in a child."""

    def __init__(self, in_a_child):
        self.held, self.child, start = [], None, memory.anonymous(os.getpid())
        if in_a_child:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            self.child = subprocess.Popen([sys.executable, "-c", CHILD], **pipes)
        pids = [os.getpid(), *([self.child.pid] if self.child else [])]
        watchdog_client.node_memory = lambda *_: SimpleNamespace(
            room=start + 600 * MIB - sum(map(memory.anonymous, pids))
        )

    async def leak(self):
        if self.child:
            self.child.stdin.write(b"\n")
            self.child.stdout.readline()
        else:
            self.held.append(b"x" * (24 * MIB))
        return self.child.pid if self.child else os.getpid()

    async def wait_for(self, path):
        while not path.exists():
            await asyncio.sleep(0.02)
        return os.getpid()
