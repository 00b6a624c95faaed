"""A user's script, whose run folders are kept from each release. Its classes must not change.

    python jobs.py FOLDER [--cut] JOB...

Each job runs in FOLDER/JOB, and its result is printed as a line of JSON. With --cut it ends as its
stored folder did. Between them, the jobs store every kind of value that raykeep pickles by name.
"""

import dataclasses
import enum
import hashlib
import json
import os
import random
import signal
import sys
from pathlib import Path

import numpy
import ray
import torch

import raykeep

STEPS, CUT_IN_STEP = 6, 3


def mixed(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def network():
    return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))


def numbers(tensors):
    whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors)
    return [number for each in whole for number in each.flatten().tolist()]


def await_the_kill():
    print("cut here", flush=True)
    while True:
        signal.pause()


class Mode(enum.Enum):
    WARM = 1
    COLD = 2


@dataclasses.dataclass
class Cursor:
    at: int = 0
    mode: Mode = Mode.WARM

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


class Learner(raykeep.KeptActor):
    transient = ("lock",)

    def __init__(self):
        import threading

        random.seed(1)
        numpy.random.seed(2)
        self.lock = threading.Lock()
        self.links = {"lock": self.lock, "actor": self}
        self.cursor, self.chain, self.modes = Cursor(), "", []
        self.table = numpy.zeros(10_000)
        self.head = self.table[:4]

    @raykeep.setup
    def build(self):
        torch.manual_seed(3)
        self.model = network()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)

    def train(self, batch, mode):
        self.optimizer.zero_grad()
        with self.links["lock"]:
            loss = (self.model(batch + torch.rand(3)) - 1).square().mean()
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        self.cursor.at += 1
        self.table[self.cursor.at % 4] += numpy.random.random()
        self.modes.append(mode)
        self.last_batch = batch.double()
        self.chain = mixed(self.chain, self.cursor.at, random.random(), self.head.tolist())
        return loss.item()

    @raykeep.readonly
    def draw(self):
        return random.random()

    @raykeep.readonly
    def pid(self):
        return os.getpid()

    @raykeep.readonly
    def report(self):
        cold = [mode is Mode.COLD for mode in self.links["actor"].modes]
        return [self.chain, cold, numbers([*self.model.parameters(), self.last_batch])]


def lone(path, cut):
    """Its actor dies once, and the job is killed in a step."""
    random.seed(4)
    torch.manual_seed(5)
    with raykeep.start(path, config={"optimizer": {"rate": 0.01}}) as run:
        learner = Learner.options(name="policy").remote()
        learner.build.remote()
        cursor = run.keep("cursor", Cursor())
        for step in run.steps(STEPS, progress=False):
            cursor.at += random.randrange(100)
            loss = ray.get(learner.train.remote(torch.rand(4, 3), cursor.mode))
            run.log(loss=loss, draw=ray.get(learner.draw.remote()), at=cursor.at)
            cursor.mode = Mode.COLD
            if step == 1:
                run.checkpoint()
                if cut:
                    os.kill(ray.get(learner.pid.remote()), signal.SIGKILL)
            if cut and step == CUT_IN_STEP:
                await_the_kill()
        return ray.get(learner.report.remote())


class Rank(raykeep.KeptActor):
    def __init__(self):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        self.mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        self.model = fully_shard(network(), mesh=self.mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        torch.manual_seed(torch.distributed.get_rank())

    def train(self):
        from torch.distributed.tensor import DTensor, Partial

        self.optimizer.zero_grad()
        loss = (self.model(torch.rand(4, 3)) - 1).square().mean()
        loss.backward()
        self.optimizer.step()
        self.loss = DTensor.from_local(loss.detach(), self.mesh, [Partial()])
        return loss.item()

    @raykeep.readonly
    def report(self):
        return numbers([*self.model.parameters(), self.loss])


def group(path, cut):
    """Two FSDP ranks, killed in a step."""
    with raykeep.start(path) as run:
        ranks = Rank.options(name="policy").group(2)
        for step in run.steps(STEPS, progress=False):
            run.log(losses=ray.get(ranks.train.remote()))
            if step == 1:
                run.checkpoint()
            if cut and step == CUT_IN_STEP:
                await_the_kill()
        return ray.get(ranks.report.remote())


class Ledger(raykeep.KeptActor):
    def __init__(self):
        self.chain = ""

    def enter(self, *entry):
        self.chain = mixed(self.chain, entry)
        return self.chain

    def refuse(self, error):
        self.enter(type(error).__name__)
        raise error


@ray.remote(num_cpus=0)
class Plain:
    def double(self, number):
        return 2 * number


class Publisher(raykeep.KeptActor):
    def __init__(self, plain):
        self.plain, self.model, self.heard = plain, network(), []
        for each in self.model.parameters():
            each.detach().zero_()

    def connect(self, ledger, ledgers):
        self.ledger, self.ledgers, self.enter = ledger, ledgers, ledger.enter
        self.ahead = self.enter.remote("first")

    def publish(self, boxed):
        amount = ray.get(self.plain.double.remote(ray.get(boxed["amount"])))
        for each in self.model.parameters():
            each.detach().add_(amount)
        self.heard += ray.get([self.ahead, *self.ledgers.enter.remote(amount)])
        self.ahead = self.enter.remote(amount)
        self.version = raykeep.publish(self.model, keep=1)
        return self.version

    @raykeep.readonly
    def report(self):
        last = ray.get(self.ledger.enter.remote("last"))
        return [self.heard, last, numbers(self.version.load({}).values())]


class Sampler(raykeep.KeptActor):
    transient = ("model",)

    def __init__(self):
        self.model, self.sums = network(), []

    @raykeep.latest
    def load(self, version):
        version.load(self.model)

    def remember(self):
        self.sums.append(sum(numbers(self.model.parameters())))
        return self.sums


def handles(path, cut):
    """Handles, refs and versions in state, arguments and results. It stops between two steps."""
    with raykeep.start(path) as run:
        publisher = Publisher.options(name="policy").remote(Plain.remote())
        publisher.connect.remote(Ledger.remote(), Ledger.options(name="ledgers").group(1))
        sampler = Sampler.remote()
        for step in run.steps(STEPS, progress=False):
            if cut and step == CUT_IN_STEP:
                break
            sampler.load.remote(publisher.publish.remote({"amount": ray.put(step + 1)}))
            run.log(sums=ray.get(sampler.remember.remote()))
            if step == 1:
                run.checkpoint()
        return None if cut else ray.get(publisher.report.remote())


class Forgiving(raykeep.KeptActor):
    def __init__(self, ledger):
        self.ledger, self.caught, self.model = ledger, [], torch.nn.Linear(1, 1)

    def attempt(self, error):
        try:
            ray.get(self.ledger.refuse.remote(error))
        except type(error):
            self.caught.append(error)
        return [repr(each) for each in self.caught]


def failed(path, cut):
    """Calls that raise. The last error is not caught, and ends the job in a step."""
    errors = [
        raykeep.ActorLost("other", "killed", "it was lost"),
        raykeep.checkpoint.CheckpointError("no such checkpoint"),
        raykeep.RaykeepError("bad input"),
    ]
    with raykeep.start(path) as run:
        ledger = Ledger.remote()
        forgiving = Forgiving.options(name="policy").remote(ledger)
        for step in run.steps(STEPS, progress=False):
            run.log(caught=ray.get(forgiving.attempt.remote(errors[step % 3])))
            try:
                ray.get(ledger.refuse.remote(KeyError(step)))
            except KeyError:
                if cut and step == CUT_IN_STEP:
                    raise
            if step == 1:
                run.checkpoint()
        return ray.get(ledger.enter.remote("last"))


def plain_state():
    weight = torch.arange(12.0).reshape(3, 4)
    return {
        "model": {"weight": weight, "tied": weight, "half": weight.bfloat16()[1:]},
        "counts": numpy.arange(5),
        "rest": [1, 2.5, "text", None, (True, b"bytes")],
    }


if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    for name in (each for each in names if each != "--cut"):
        result = globals()[name](Path(folder, name), "--cut" in names)
        print(json.dumps({name: result}), flush=True)
