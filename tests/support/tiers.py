"""The fast tier from outside: a locked run folder, an actor's space in it, and what is left."""

import contextlib
import os

import psutil

from raykeep.fast_tier import client
from raykeep.fast_tier.client import Space, TierSettings
from raykeep.store.folder import RunFolder
from raykeep.util import lock, memory
from tests.support.faults import wait_for
from tests.support.runs import survivors

MIB, GIB = 1 << 20, 1 << 30
NO_HEADROOM = memory.Monitor(0.0, -1)  # Ray would kill at once


class LockedRun(contextlib.ExitStack):
    """A run folder whose lock is held, as by its driver."""

    def __init__(self, path):
        super().__init__()
        self.folder = RunFolder(path)
        self.folder.path.mkdir(exist_ok=True)
        self.lock = lock.acquire(self.folder.lock, 5)
        self.callback(self.lock.release)
        self.callback(client.end, self.folder)

    def space(self, label="policy", monitor=None, timeout=60, **settings):
        (history := self.folder.actor(label).history).path.mkdir(parents=True, exist_ok=True)
        checkpoints = history.checkpoint(0).parent
        space = Space(self.folder, TierSettings(**settings), label, checkpoints, monitor, timeout)
        self.callback(space.close)
        return space


def fill(space, size=MIB, position=5):
    """Writes and records a copy, and returns the file's closed `Held`."""
    with space.reserve(size, size) as held:
        for offset in range(0, size, MIB):
            os.pwrite(held.fd, b"x" * MIB, offset)
    assert space.record(held.id, [{"position": position}])
    return held


def holder_of(folder):
    return psutil.Process(wait_for(lambda: client.holder_pid(folder), "the holder"))


def wait_until_gone(process):
    wait_for(lambda: not survivors([process]), "the holder to end")
