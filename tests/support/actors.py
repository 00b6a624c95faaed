"""Small actors, light enough to restart in a second."""

import hashlib
import os
import random

import numpy

import raykeep


class Tally(raykeep.KeptActor):
    """Its digest depends on every call, their order, and the random numbers that each drew."""

    transient = ("faults",)

    def __init__(self, faults):
        self.faults = faults
        faults.hook()
        faults.trip("in-init")
        random.seed(1)
        numpy.random.seed(2)
        self.chain = ""
        self.count = 0
        self.table = numpy.zeros(300_000)
        self.seen = {}

    def add(self, value):
        self.count += 1
        self.table[self.count] += numpy.random.random()
        self.faults.trip(f"in-add-{value}")
        text = f"{self.chain} {value} {random.random()}"
        self.chain = hashlib.sha256(text.encode()).hexdigest()[:16]
        return self.count, self.chain

    def note(self, caller, value):
        self.seen.setdefault(caller, []).append(value)
        self.faults.trip(f"in-note-{caller}-{value}")
        return len(self.seen[caller])

    @raykeep.readonly
    def sample(self):
        drawn = random.random(), numpy.random.random()
        self.faults.trip(f"in-sample-{self.count}")
        return self.count, drawn

    @raykeep.readonly
    def digest(self):
        return self.count, self.chain, float(self.table.sum()), self.seen

    @raykeep.readonly
    def pid(self):
        return os.getpid()
