"""A job of small actors that uses most of what a kept actor can do, for `raykeep drill`.

python -m tests.support.drilled STEPS [groups] [dear] [mistakes]
"""

import hashlib
import random
import sys
import time

import numpy
import ray

import raykeep


def mixed(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


class Ledger(raykeep.KeptActor):
    def __init__(self):
        self.entries, self.chain = set(), ""

    def enter(self, entry):
        self.entries.add(entry[:2])
        self.chain = mixed(self.chain, entry)
        return self.chain


class Learner(raykeep.KeptActor):
    def __init__(self, ledger, seconds=0.01):
        self.ledger, self.updates, self.seconds = ledger, 0, seconds

    @raykeep.setup
    def build(self, size):
        random.seed(1)
        self.weights, self.generator = numpy.zeros(size), numpy.random.default_rng(2)

    def train(self, samples):
        self.weights += self.generator.random(len(self.weights)) * sum(samples)
        time.sleep(self.seconds)
        self.updates += 1
        return ray.get(self.ledger.enter.remote(mixed(self.weights.sum(), random.random())))

    def publish(self):
        return raykeep.publish({"sum": float(self.weights.sum())})


class Sampler(raykeep.KeptActor):
    transient = ("state",)

    def __init__(self):
        numpy.random.seed(3)
        self.state = {"sum": 0.0}

    @raykeep.latest
    def load(self, version):
        self.state = version.load({"sum": 0.0})

    @raykeep.readonly
    def sample(self):
        time.sleep(0.005)
        return (numpy.random.random(4) + self.state["sum"] % 1).tolist()

    @raykeep.readonly
    async def peek(self):
        return self.state["sum"]


class Rank(raykeep.KeptActor):
    def __init__(self):
        import torch

        torch.manual_seed(torch.distributed.get_rank())
        self.total = torch.zeros(1000)

    def add(self, samples):
        import torch

        torch.distributed.all_reduce(part := torch.rand(1000) * sum(samples))
        time.sleep(0.005)
        self.total = self.total / 2 + part
        torch.distributed.all_reduce(mean := self.total.mean())
        return mean.item()


class Careless(raykeep.KeptActor):
    transient = ("calls",)

    def __init__(self):
        self.looks, self.calls, self.total = 0, 0, 0

    @raykeep.readonly
    def look(self):
        self.looks += 1

    def add(self):
        self.calls += 1
        self.total += self.calls
        return self.total


class Count:
    value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def main(steps, *variants):
    with raykeep.start("runs/never-used", journal_limit="16KiB") as run:
        random.seed(4)
        if "mistakes" in variants:
            careless = Careless.options(name="careless").remote()
            for _ in run.steps(int(steps)):
                run.log(total=ray.get([careless.look.remote(), careless.add.remote()])[1])
                run.checkpoint()
            return
        ledger, seconds = (
            Ledger.options(name="ledger").remote(),
            0.4 if "dear" in variants else 0.01,
        )
        learner = Learner.options(name="learner").remote(ledger, seconds)
        learner.build.remote(50_000)
        sampler, count = Sampler.options(name="sampler").remote(), run.keep("count", Count())
        ranks = Rank.options(name="ranks").group(2) if "groups" in variants else None
        for _ in run.steps(int(steps), progress=False):
            samples = sampler.sample.remote()
            refs = [learner.train.remote(samples), sampler.peek.remote()]
            refs += ranks.add.remote(samples) if ranks else []
            sampler.load.remote(learner.publish.remote())  # which nobody awaits
            count.value += random.randrange(9)
            run.log(results=ray.get(refs), count=count.value)


if __name__ == "__main__":
    from tests.support import drilled

    drilled.main(*sys.argv[1:])
