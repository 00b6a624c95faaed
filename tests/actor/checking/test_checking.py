"""The check after a recovery, for each row of its table. The job runs in this process."""

import argparse
import itertools
import os
import random
import threading
import time
import uuid
from pathlib import Path

import numpy
import pytest
import torch

import raykeep
from raykeep.actor.checking import fingerprinter
from raykeep.errors import Diverged
from tests.support.noisy import Trainer

FRESH, DRAWS = random.SystemRandom(), itertools.cycle([1.0, 1.04, 0.97])


class Impure(raykeep.KeptActor):
    def __init__(self):
        self.sessions, self.log, self.weights = {}, [], torch.zeros(1000)
        self.alias, self.ids = self.log, numpy.zeros(3, int)

    def open(self):
        self.sessions[key := uuid.uuid4()] = {"turns": 0}
        self.log += [(time.time(), Path(str(os.urandom(3))))] * FRESH.randrange(4)
        self.rng, self.seen = numpy.random.default_rng(), {FRESH.random()}
        return key

    def use(self, key):
        self.sessions[key]["turns"] += 1
        self.weights += self.rng.random()
        return {"seconds": time.perf_counter()}

    def spoil(self, what):
        if what == "one element":
            self.weights[517] += next(DRAWS)
        elif what == "an integer":
            self.ids[0] = FRESH.getrandbits(40)
        elif what == "a long list":
            self.log += [[FRESH.random()] for _ in range(300)]
        else:
            os.remove(what)

    @raykeep.readonly
    def look(self):
        return self.sessions, self.log, self.alias is self.log, self.seen, self.weights.tolist()


def test_ids_timers_and_unseeded_generators_come_back_as_they_were(job_of):
    job = job_of(Impure)
    for _ in range(4):
        job.call("use", job.call("open"))
    before = job.call("look")
    assert job.kill() == "identical"
    assert job.recoveries[0][1] == "restored step 0 and replayed 8 calls; no step lost"
    assert job.call("look") == before


@pytest.mark.parametrize(
    ("what", "words"),
    [
        ("one element", "after spoil is replayed, weights differs"),
        ("an integer", "after spoil is replayed, ids differs"),
        ("a long list", "after spoil is replayed, alias"),
        ("a file", "spoil raised FileNotFoundError"),
    ],
)
def test_anything_else_is_named(job_of, tmp_path, monkeypatch, what, words):
    monkeypatch.chdir(tmp_path)
    Path("a file").touch()
    (job := job_of(Impure)).call("spoil", what)
    with pytest.raises(Diverged, match=words):
        job.kill()


class Flaky(raykeep.KeptActor):
    def __init__(self):
        self.tries, self.table = 0, torch.zeros(1 << 20)

    def update(self, flag, early):
        self.tries += 1
        self.table += early
        if flag.exists():
            raise MemoryError
        self.table[12345] += 1  # which no sample sees

    @raykeep.readonly
    def look(self):
        return self.tries, self.table.sum().item()


def fail_once(job, flag, early):
    flag.touch()
    with pytest.raises(MemoryError):
        job.call("update", flag, early)
    flag.unlink()
    job.call("update", flag, early)


def test_a_call_that_failed_once_is_not_applied_twice(job_of, tmp_path):
    fail_once(job := job_of(Flaky), tmp_path / "tight", early=0)
    assert (job.kill(), job.call("look")) == ("identical", (2, 1))
    fail_once(job, tmp_path / "tight", early=1)
    with pytest.raises(Diverged, match="update had raised, and its replay got further"):
        job.kill()


class Forgetful(raykeep.KeptActor):
    def __init__(self):
        self.port, self.count, self.momentum = FRESH.random(), 0, torch.zeros(2)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]

    def add(self):
        self.count, self.momentum = self.count + 1, self.momentum + 1
        return self.port, self.momentum.tolist()


def test_what_a_state_dict_leaves_out_comes_back_if_it_had_changed(job_of):
    port, _ = (job := job_of(Forgetful)).call("add")
    job.actors.save(job.actors.names)
    job.call("add")
    assert job.kill() == "identical"
    new_port, momentum = job.call("add")
    assert (new_port != port, momentum) == (True, [3, 3])


class OwnState(Trainer):
    def __init__(self, loaded):
        super().__init__(torch.optim.AdamW, 1e-3)
        self.loaded = loaded

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        if "optimizer" in self.loaded:
            self.optimizer.load_state_dict(state["optimizer"])

    def backward(self):
        self.model(torch.ones(2, 8)).sum().backward()


def test_a_model_is_still_judged_though_its_state_dict_has_no_gradients(job_of):
    job = job_of(OwnState, ["optimizer"])
    job.call("train", 1), job.call("backward"), job.actors.save(job.actors.names)
    assert job.kill() == "identical"
    assert "model" not in job.recoveries[0][1]
    job.call("train")
    with pytest.raises(Diverged, match=r"after train is replayed, model\."):
        job.kill()


def test_what_a_load_state_dict_forgets_comes_back_all_the_same(job_of):
    job = job_of(OwnState, [])
    job.call("train", 1), job.actors.save(job.actors.names)
    assert job.kill() == "identical"


class WithEngine(Forgetful):
    transient = ("engine",)

    def __init__(self):
        self.count, self.engine = 0, argparse.Namespace(requests=0, cache=torch.zeros(2))

    state_dict, load_state_dict = Forgetful.state_dict, Forgetful.load_state_dict

    def add(self):
        self.count += 1

    @raykeep.readonly
    def generate(self):
        self.engine.requests += 1
        self.engine.cache += 1
        return self.engine.requests


def test_the_insides_of_what_is_not_kept_are_neither_judged_nor_set(job_of):
    job = job_of(WithEngine)
    job.call("generate"), job.call("add")
    assert (job.kill(), job.call("generate")) == ("identical", 1)


def test_calls_without_a_fingerprint_are_never_said_to_have_lost_no_step(job_of, monkeypatch):
    monkeypatch.setattr(fingerprinter, "_MOST_CREDIT", -1.0)
    (job := job_of(Flaky)).call("update", Path("absent"), 1)
    assert job.kill() is None
    assert job.recoveries[0][1].endswith("compared whole only before its last call")
    job.call("update", Path("absent"), 1)
    job.commit(0)
    assert job.kill() == "identical"


class WrappedLater(raykeep.KeptActor):
    def __init__(self):
        self.model = torch.nn.LazyLinear(1)

    @raykeep.setup
    def wrap(self):
        self.model._lock = lock = threading.Lock()
        self.model.register_forward_hook(lambda _, __, out: out + 1 + lock.locked())

    def predict(self):
        return self.model(torch.ones(2)).item()


def test_what_a_later_setup_call_attaches_is_built_again_and_not_saved(job_of):
    (job := job_of(WrappedLater)).call("wrap")
    before = job.call("predict")
    assert job.actors.save(job.actors.names)
    assert (job.kill(), job.call("predict")) == ("identical", before)


class Loaders(raykeep.KeptActor):
    transient = ("loaded",)

    def __new__(cls, tag):
        (made := super().__new__(cls)).loaded = [tag]
        return made

    def __init__(self, tag): ...

    @raykeep.latest(key="name")
    def load(self, version, name="a"):
        self.loaded.append((name, version))

    @raykeep.readonly
    def look(self):
        return self.loaded


def test_new_runs_and_the_last_call_for_each_key_is_made_again(job_of):
    job = job_of(Loaders, "new")
    for arguments in [(1,), (2, "b"), (3, "a"), (4, "c")]:
        job.call("load", *arguments)
    for _ in range(2):
        job.kill()
        assert job.call("look") == ["new", ("b", 2), ("a", 3), ("c", 4)]
        job.actors.save(job.actors.names)
    with pytest.raises(raykeep.RaykeepError, match="has no argument 'nam'"):
        raykeep.latest(key="nam")(lambda self, name: None)
