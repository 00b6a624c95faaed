"""An actor whose dear calls fill the fast tier, and whose own memory then fills the node."""

import time

import numpy

import raykeep
from raykeep import context
from raykeep.fast_tier import client
from raykeep.util import memory

MIB = 1 << 20


class Growing(raykeep.KeptActor):
    transient = ("hoard",)

    def __init__(self, mib):
        self.weights, self.hoard = numpy.ones(mib * MIB // 8), []

    def train(self, seconds):
        time.sleep(seconds)
        self.weights += 1
        return float(self.weights[-1])

    @raykeep.readonly
    def grow(self, mib_left, monitor=None):
        """Takes all but that much of what a node with no fast tier has, as fast as one core can.

        Returns the MiB that are really left.
        """
        folder = context.current_launch().folder
        for _ in range(10):  # what is being freed counts as used for a moment
            while client.node_memory(folder, monitor).room > (mib_left + 32) * MIB:
                self.hoard.append(b"x" * (32 * MIB))
            time.sleep(0.1)
        return memory.of_node(monitor).room // MIB


def tier_of(folder):
    """The MiB in memory and on the disk, and the reason."""
    usage = client.usage(folder, 60)
    return usage and (usage.in_memory // MIB, usage.on_disk // MIB, usage.reason)
