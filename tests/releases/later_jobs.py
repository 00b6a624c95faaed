"""A second script like `jobs.py`, for what release 0d9e699 lacked. Its classes must not change.

python later_jobs.py FOLDER [--cut] JOB...
"""

import hashlib
import json
import os
import secrets
import signal
import sys
from pathlib import Path

import numpy
import ray
import torch

import raykeep

STEPS, CUT_IN_STEP = 6, 3
TOKEN = "made-up-Token-0001"  # which that release stored in the clear


def mixed(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def steps(run, cut):
    """Yields the steps, with a checkpoint early on. A cut job then waits in one to be killed."""
    for step in run.steps(STEPS, progress=False):
        yield step
        if step == 1:
            run.checkpoint()
        if cut and step == CUT_IN_STEP:
            print("cut here", flush=True)
            while True:
                signal.pause()


class Publisher(raykeep.KeptActor):
    def __init__(self):
        self.weights = torch.ones(1 << 20)

    def train(self, step):
        self.weights[step::50_000] += step + 1
        return raykeep.publish({"weights": self.weights}, dtype="bfloat16")


class Reader(raykeep.KeptActor):
    transient = ("weights",)

    def __init__(self):
        self.weights, self.sums = torch.zeros(1 << 20, dtype=torch.bfloat16), []

    @raykeep.latest
    def load(self, version):
        version.load({"weights": self.weights})

    def remember(self):
        self.sums.append(self.weights.double().sum().item())
        return self.sums


def patches(path, cut):
    """Versions that are patches to the one before."""
    with raykeep.start(path) as run:
        publisher, reader = Publisher.options(name="policy").remote(), Reader.remote()
        for step in steps(run, cut):
            reader.load.remote(publisher.train.remote(step))
            run.log(sums=ray.get(reader.remember.remote()))
        return ray.get(reader.remember.remote())


class Buffer(raykeep.KeptActor):
    def __init__(self):
        self.total, self.refs = numpy.zeros(4), []

    def add(self, batch, boxed):
        self.total += batch.reshape(4, -1).sum(1) + raykeep.once(len, batch)
        self.refs = [*self.refs[-1:], *boxed]
        return batch * 2

    @raykeep.readonly
    def report(self):
        return [*self.total.tolist(), *(each.sum().item() for each in ray.get(self.refs))]


def payloads(path, cut):
    """Large arguments and results, the values of refs, and an outcome of `once`."""
    with raykeep.start(path) as run:
        buffer = Buffer.options(name="policy").remote()
        for step in steps(run, cut):
            batch = numpy.full(1 << 18, step + 1.0)
            doubled = ray.get(buffer.add.remote(batch, [ray.put(batch + 1)]))
            run.log(doubled=doubled.sum().item())
        return ray.get(buffer.report.remote())


class Engine(raykeep.KeptActor):
    def __init__(self):
        self.adapters, self.weights = {}, None

    @raykeep.setup
    def launch(self, name):
        self.name = name

    @raykeep.latest(key="name")
    def adapt(self, name, value):
        self.adapters[name] = value

    def receive(self, weights):
        self.weights = weights

    async def generate(self, prompt):
        return mixed(self.name, sorted(self.adapters.items()), self.weights, prompt)


class Trainer(raykeep.KeptActor):
    def __init__(self, engine):
        self.engine, self.chain = engine, ""

    def train(self, batch):
        self.chain = mixed(self.chain, batch)
        return self.chain

    @raykeep.push
    def push(self):
        ray.get(self.engine.receive.remote(self.chain))


def server(path, cut):
    """A server with setup, `latest` and pushed weights, and a request that is held over."""
    with raykeep.start(path) as run:
        engine = Engine.options(recovery="restart").remote()
        ray.get(engine.launch.remote("engine"))
        trainer = Trainer.options(name="policy").remote(engine)
        ray.get(trainer.push.remote())
        ahead = run.hold("ahead", engine.generate.remote(0))
        for step in steps(run, cut):
            run.log(chain=ray.get(trainer.train.remote(ray.get(ahead.value))))
            ray.get([trainer.push.remote(), engine.adapt.remote(f"adapter-{step % 3}", step)])
            ahead.value = engine.generate.remote(step + 1)
        return ray.get(ahead.value)


class Adder(raykeep.KeptActor):
    def __init__(self, token=None):
        self.model = torch.nn.Linear(2, 1).requires_grad_(False)
        self.model.weight.zero_(), self.model.bias.zero_()

    def add(self, amount, noise=False):
        self.model.weight += amount + noise * (1 + secrets.randbelow(1000))
        return self.model.weight.sum().item()

    @raykeep.readonly
    def pid(self):
        return os.getpid()


def steered(path, cut):
    """Kept snapshots, a change of settings, a secret and a mirror. `freeze.py` rolls it back."""
    kept = raykeep.Snapshots(every=1, keep=8, best="reward")
    options = {"snapshots": kept, "mirror": f"{path}-mirror", "allow_change": True}
    for rate, total in [(1.0, 2), (0.5, STEPS)][(path / "mark").exists() :]:
        with raykeep.start(path, config={"rate": rate, "hub_token": TOKEN}, **options) as run:
            adder = Adder.options(name="policy").remote(TOKEN)
            for step in run.steps(total, progress=False):
                run.log(reward=-abs(step - 1), total=ray.get(adder.add.remote(rate)))
                if step == 0:
                    run.snapshot("first")
            result = ray.get(adder.add.remote(0.0))
    return result


def fallback(path, cut):
    """A replay differs, which leaves a request to go back to a snapshot."""
    with raykeep.start(path, snapshots=raykeep.Snapshots(every=CUT_IN_STEP)) as run:
        adder = Adder.options(name="policy").remote()
        for step in run.steps(STEPS, progress=False):
            run.log(total=ray.get(adder.add.remote(1.0, noise=cut and step == CUT_IN_STEP)))
            if cut and step == CUT_IN_STEP + 1:
                os.kill(ray.get(adder.pid.remote()), signal.SIGKILL)
                ray.get(adder.add.remote(1.0))
        return ray.get(adder.add.remote(0.0))


if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    for name in (each for each in names if each != "--cut"):
        result = globals()[name](Path(folder, name), "--cut" in names)
        print(json.dumps({name: result}), flush=True)
