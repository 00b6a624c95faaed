"""Actors whose state lies where a checkpoint could miss it. Each has a `step` that shows it.

`tests.support.fresh` runs this file anew for each incarnation, as a new process would.
"""

import collections
import copy
import dataclasses
import functools
import itertools
import logging
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import torch

import raykeep

KEPT, REFUSED = {}, {}


def kept(cls):
    KEPT[cls.__name__] = cls
    return cls


def refused(path):
    def note(cls):
        REFUSED[cls.__name__] = path
        return cls

    return note


class Actor(raykeep.KeptActor):
    pass


# Variables of modules, classes and functions

rng, total, table, rate = numpy.random.default_rng(0), 0, numpy.zeros((400, 400)), 0.5
numbers, history, shared = itertools.count(), {"rewards": []}, {"inner": [0]}
noise, average = torch.Generator().manual_seed(0), torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(average.weight)
logger, pool = logging.getLogger(__name__), None


@kept
class Globals(Actor):
    def step(self):
        global total, created
        total, created = total + next(numbers), globals().get("created", 0) + 1
        history["rewards"].append(rng.random())
        table[123, 45] += rate
        return total, created, history, table.sum(), torch.rand((), generator=noise).item()


@kept
class GlobalModel(Actor):
    def __init__(self):
        torch.nn.init.ones_(average.weight)

    def step(self):
        average.weight.data.mul_(0.5)
        return average.weight.item()


@kept
class GlobalThatChangesLate(Actor):
    def __init__(self):
        self.inner, self.count = shared["inner"], 0

    def step(self):
        self.count += 1
        if self.count > 4:
            self.inner.append(self.count)
        return shared


@kept
class LateLambda(Actor):
    def step(self):
        global total
        total += 1
        self.look = getattr(self, "look", lambda: total)
        return self.look()


@kept
class ProcessThings(Actor):
    def step(self):
        global pool
        pool = pool or ThreadPoolExecutor(1)
        logger.debug("a step")
        return pool.submit(square, 3).result()


@functools.cache
def square(n):
    return n * n


class Registry:
    count, seen = 0, []

    def __init__(self):
        Registry.count += 1
        self.seen.append(self.count)


@kept
class ClassAttributes(Actor):
    calls = 0

    def step(self):
        type(self).calls += 1
        return self.calls, Registry().seen


def remember(n, memory=[], *, counts=collections.Counter()):  # noqa: B006
    memory.append(n)
    counts[n % 2] += 1
    remember.calls = getattr(remember, "calls", 0) + 1
    return memory, counts, remember.calls


def counted(function):
    calls = 0

    @functools.wraps(function)
    def wrapper(*args):
        nonlocal calls
        calls += 1
        return calls, function(*args)

    return wrapper


@kept
class DefaultsAndClosures(Actor):
    @counted
    def step(self):
        return remember(1)


class Stats:
    def __init__(self):
        self.lock, self.count = threading.Lock(), 0


stats = Stats()


@kept
class GlobalWithALock(Actor):
    def step(self):
        with stats.lock:
            stats.count += 1
        return stats.count


# State that instances share


class Borg:
    state = {}  # noqa: RUF012

    def __init__(self):
        self.__dict__ = self.state


@kept
class SharedDict(Actor):
    def __init__(self):
        self.built = Borg()
        self.built.count = 0

    def step(self):
        self.late = getattr(self, "late", None) or Borg()
        self.late.count += 1
        return self.built.count, Borg().count


@kept
class SharedWithATransient(Actor):
    transient = ("loader",)

    def __init__(self):
        self.generator, self.seen = random.Random(0), []
        self.loader = collections.namedtuple("Loader", "rng seen")(self.generator, self.seen)

    def step(self):
        self.loader.seen.append(self.loader.rng.random())
        return self.loader.seen


# Hooks


class Clipper:
    def __init__(self):
        self.calls = 0

    def __call__(self, gradient):
        self.calls += 1
        return gradient * self.calls

    def on_forward(self, module, inputs, output):
        return self(output)


def scale(store, module, inputs, output):
    store.append(1)
    return output * len(store)


class WithAModel(Actor):
    def __init__(self):
        self.model = torch.nn.Linear(1, 1)
        torch.nn.init.ones_(self.model.weight), torch.nn.init.ones_(self.model.bias)

    def step(self):
        (output := self.model(torch.ones(1))).backward()
        return output.item(), self.model.weight.grad.item(), self.model.bias.grad.item()


@kept
class Hooks(WithAModel):
    def __init__(self):
        super().__init__()
        calls = [0]

        def warm_up(gradient):
            calls[0] += 1
            return gradient * calls[0]

        self.model.weight.register_hook(warm_up)
        self.model.bias.register_hook(Clipper())
        self.model.register_forward_hook(Clipper().on_forward)
        self.model.register_forward_hook(functools.partial(scale, []))


@kept
class LateHook(WithAModel):
    def step(self):
        if not self.model._forward_hooks and self.model.weight.grad is not None:
            self.model.register_forward_hook(lambda _, __, output: 2 * output)
        return super().step()


@kept
class Training(WithAModel):
    def __init__(self):
        super().__init__()
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)

    def step(self):
        found = super().step()
        self.optimizer.step()
        return found


# What a state_dict leaves out


class Mean:
    def __init__(self):
        self.stats, self.count, self.rng = {"mean": 0.0, "last": 0}, 0, random.Random(0)
        self.squares, self.lock = torch.zeros(3), threading.Lock()

    def add(self):
        self.count, self.stats["last"] = self.count + 1, self.stats["last"] + 2
        self.stats["mean"] += (self.rng.random() - self.stats["mean"]) / self.count
        self.squares += self.count**2
        return self.stats, self.squares.tolist()

    def state_dict(self):
        return {"mean": self.stats["mean"]}

    def load_state_dict(self, state):
        self.stats["mean"], self.count = state["mean"], 0


@kept
class LeftOutByAHelper(Actor):
    def __init__(self):
        self.mean = Mean()

    def step(self):
        return self.mean.add()


@kept
class LeftOutByTheActor(Training):
    def __init__(self):
        super().__init__()
        self.mean = Mean()

    def state_dict(self):
        return self.model.state_dict()

    def load_state_dict(self, state):
        self.model.load_state_dict(state)

    def step(self):
        return super().step(), self.mean.add()


class Stream:
    """Its load is right only once."""

    def __init__(self):
        self.items, self.taken, self.total = (n for n in range(99)), 0, 0

    def take(self):
        self.taken, self.total = self.taken + 1, self.total + next(self.items)
        return self.total

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        for _ in range(state["taken"]):
            self.take()


class Outer:
    def __init__(self):
        self.saved, self.forgotten = Stream(), Stream()

    def state_dict(self):
        return self.saved.state_dict()

    def load_state_dict(self, state):
        self.saved.load_state_dict(state)


@kept
class NestedHelpers(Actor):
    def __init__(self):
        self.outer = Outer()

    def step(self):
        return self.outer.saved.take(), self.outer.forgotten.take()


class Average:
    """As `torch_ema`: it holds clones of the weights, with their graphs, and its load copies."""

    def __init__(self):
        self.clones = []

    def state_dict(self):
        return {"clones": self.clones}

    def load_state_dict(self, state):
        self.clones = copy.deepcopy(state["clones"])


@kept
class LoadThatCopies(WithAModel):
    def __init__(self):
        super().__init__()
        self.average = Average()

    def step(self):
        self.average.clones.append(self.model.weight.clone())
        return sum(self.average.clones).item()


class Shuffler:
    """As torchdata's samplers: its load draws from a generator that no call has moved."""

    def __init__(self):
        self.rng, self.count = random.Random(0), 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count, _ = state["count"], self.rng.random()


@kept
class LoadThatDraws(Actor):
    def __init__(self):
        self.shuffler = Shuffler()

    def step(self):
        self.shuffler.count += 1
        return self.shuffler.count > 5 and self.shuffler.rng.random()


# What an object's own pickling drops


@dataclasses.dataclass
class Dropping:
    visits: dict

    def __getstate__(self):
        return {"visits": {}}


class FromItsArguments:
    """As gymnasium's `EzPickle`."""

    def __init__(self, size):
        self.size, self.position, self.agents = size, numpy.zeros(size), ["a"]

    def __reduce__(self):
        return type(self), (self.size,)


@kept
class DroppedByPickle(Actor):
    def __init__(self):
        self.counter, self.env = Dropping({}), FromItsArguments(3)

    def step(self):
        self.counter.visits[len(self.counter.visits)] = 1
        self.env.position, self.env.agents = self.env.position + 1, ["a"]
        return self.counter.visits, self.env.position.tolist()


class Tagged(numpy.ndarray):
    pass


class Counting(random.Random):
    calls = 0


class Single(type):
    made = {}  # noqa: RUF012

    def __call__(cls):
        return cls.made.setdefault(cls.__name__, super().__call__())


class Settings(metaclass=Single):
    count = 0


@kept
class Subclasses(Actor):
    def __init__(self):
        self.array, self.rng = numpy.zeros(2).view(Tagged), Counting(0)
        self.array.tag = 0

    def step(self):
        self.array.tag, self.rng.calls = self.array.tag + 1, self.rng.calls + 1
        Settings().count += 1
        return self.array.tag, self.rng.calls, self.rng.random(), Settings().count


@kept
class Builtins(Actor):
    def __init__(self):
        self.sandbox, self.store, self.rng = {}, [], numpy.random.default_rng(0)
        exec("x = 0", self.sandbox)
        self.push = functools.partial(scale, self.store, None, None)
        self.keys, self.data = iter(dict.fromkeys(range(99))), bytearray(2)
        self.view = numpy.frombuffer(self.data, numpy.uint8)

    def step(self):
        exec("x += len('ab')", self.sandbox)
        self.data[0] += 1
        child = self.rng.spawn(1)[0]
        return self.sandbox["x"], self.push(1), next(self.keys), int(self.view[0]), child.random()


# What cannot come back

stream, lines = (n for n in range(99)), open(__file__, "rb", buffering=0)  # noqa: SIM115


@refused("awkward:stream")
class GlobalGeneratorFunction(Actor):
    def step(self):
        return next(stream)


@refused("awkward:lines")
class GlobalFile(Actor):
    def step(self):
        return lines.read(3)


@refused("KeyedById.averages")
class KeyedById(Actor):
    def __init__(self):
        self.arrays, self.averages = [numpy.zeros(3)], {}

    def step(self):
        self.averages[id(self.arrays[0])] = self.averages.get(id(self.arrays[0]), 0) + 1


@refused("MadeLateAndDropped.counter.visits")
class MadeLateAndDropped(Actor):
    def step(self):
        self.counter = getattr(self, "counter", None) or Dropping({})
        self.counter.visits[len(self.counter.visits)] = 1


@refused("NativeEnvironment.env.position")
class NativeEnvironment(Actor):
    def __init__(self):
        self.env = FromItsArguments(3)
        self.env.physics = memoryview(bytearray(1))  # which cannot be read or saved

    def step(self):
        self.env.position += 1


class ForgetfulStream(Stream):
    def load_state_dict(self, state):
        self.taken = state["taken"]


@refused("GeneratorLeftOut.stream.items")
class GeneratorLeftOut(Actor):
    def __init__(self):
        self.stream = ForgetfulStream()

    def step(self):
        return self.stream.take()


@functools.cache
def cached_rng():
    return random.Random(0)


@functools.cache
def cached_table():
    return {"calls": 0}


local = threading.local()


@refused("awkward:cached_rng")
class CachedGenerator(Actor):
    def step(self):
        return cached_rng().random()


@refused("awkward:cached_table")
class CachedAndChanged(Actor):
    def step(self):
        cached_table()["calls"] += 1


@refused("awkward:local.count")
class ThreadLocal(Actor):
    def step(self):
        local.count = getattr(local, "count", 0) + 1


@refused("IdAsAValue.best")
class IdAsAValue(Actor):
    def step(self):
        self.model = getattr(self, "model", [1])
        self.best = id(self.model)


@refused("awkward:stream")
class LateLoss(Actor):
    count = 0

    def step(self):
        self.count += 1
        return next(stream) if self.count > 3 else os.sep
