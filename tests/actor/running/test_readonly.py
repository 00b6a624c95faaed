"""Whatever a read-only call changes is kept or refused. The job runs in this process."""

import collections
import itertools
import math
import random
import threading
import time

import numpy
import pytest
import torch

import raykeep
from raykeep.actor.checking import fingerprinter, read_check
from raykeep.actor.process.control import Snapshot
from raykeep.actor.process.links import Links
from raykeep.actor.process.user_object import UserObject
from raykeep.actor.recovery import journal_replay
from raykeep.checkpoint import commit
from raykeep.fast_tier.client import TierSettings
from raykeep.state.capture import Unsaveable
from raykeep.store.warnings import read_warnings

RAN = []
ROWS = 1 << 13  # of 64 floats, which is more than a fingerprint hashes


class Sampler:
    def __init__(self):
        self.generators = {"envs": [numpy.random.RandomState(n) for n in range(2)]}


def evaluate(net):
    with torch.no_grad():
        return net(torch.arange(8.0).view(4, 2)).sum().item(), net[1].running_mean.tolist()


def backward(net):
    net(torch.ones(2)).sum().backward()
    return net.weight.grad.tolist()


def toggle(net):
    return net.training, net.train(not net.training).training


def count(box):
    box["n"] += 1
    return box["n"]


def grow(cache):
    cache.update({len(cache) + n: [n] for n in range(50)})
    return len(cache)


def add_to_a_row(table):
    table[1001, 3] += 1
    return float(table[1001, 3])


def seeded(make):
    return lambda: (torch.manual_seed(0), make())[1]


# How to build each, and how to use it. The calls of the first kind are never made again.
MENDED = {
    "python": (lambda: random.Random(0), lambda rng: rng.gauss(0, 1)),
    "numpy": (lambda: numpy.random.default_rng(0), lambda rng: rng.random()),
    "philox": (lambda: numpy.random.Generator(numpy.random.Philox(0)), lambda rng: rng.random()),
    "nested": (Sampler, lambda own: own.generators["envs"][1].rand(400)[-1]),
    "torch": (lambda: torch.Generator(), lambda rng: torch.rand((), generator=rng).item()),
    "counter": (lambda: collections.Counter(), count),
    "queue": (lambda: collections.deque(range(50)), lambda queue: queue.popleft()),
    "mode": (lambda: torch.nn.Sequential(torch.nn.Dropout()), toggle),
}
OTHERS = {
    "cache": (dict, grow),
    "iterator": (lambda: iter(list(range(50))), next),
    "long queue": (lambda: [[n] for n in range(500)], lambda queue: queue.pop(0)),
    "array row": (lambda: numpy.zeros((ROWS, 64)), add_to_a_row),
    "tensor row": (lambda: torch.zeros(ROWS, 64), add_to_a_row),
    "statistics": (
        seeded(lambda: torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))),
        evaluate,
    ),
    "gradients": (seeded(lambda: torch.nn.Linear(2, 1)), backward),
}
KINDS = MENDED | OTHERS


class Holder(raykeep.KeptActor):
    def __init__(self, kind):
        self.kind, self.held, self.frozen = kind, KINDS[kind][0](), numpy.ones((ROWS, 64))
        self.seen = numpy.zeros(2)

    @raykeep.readonly
    def use(self, does_it=True, seconds=0.0, error=None):
        RAN.append("use")
        time.sleep(seconds)
        found = KINDS[self.kind][1](self.held) if does_it else None
        if error:
            raise error
        return found

    @raykeep.readonly
    def use_outside(self):
        return raykeep.once(RAN.append, "outside"), KINDS[self.kind][1](self.held)

    @raykeep.push
    def push(self):
        RAN.append("push")
        return KINDS[self.kind][1](self.held)

    @raykeep.readonly
    def look(self):
        RAN.append("look")
        return self.seen.tolist()

    def train(self):
        self.seen += KINDS[self.kind][1](self.held)


def undisturbed(kind, calls):
    held = KINDS[kind][0]()
    return [KINDS[kind][1](held) for _ in range(calls)]


@pytest.fixture(autouse=True)
def ample_allowance(monkeypatch):
    RAN.clear()
    monkeypatch.setattr(fingerprinter, "_MOST_CREDIT", math.inf)  # however slow the machine
    for module in (read_check, journal_replay):
        monkeypatch.setattr(module, "DEAR_SECONDS", math.inf)


@pytest.fixture(autouse=True)
def no_servers(monkeypatch):
    """The end of a push asks Ray for its servers' replies, which would start a cluster."""
    monkeypatch.setattr(Links, "end_push", lambda *_, **__: None)


@pytest.fixture
def no_allowance(monkeypatch):
    """Only a method's first call and a step's end can have a look at the state."""
    monkeypatch.setattr(fingerprinter, "_MOST_CREDIT", -1.0)
    monkeypatch.setattr(fingerprinter, "_SHARE_OF_THE_TIME", 0.0)


@pytest.fixture
def dear(monkeypatch):
    for module in (read_check, journal_replay):
        monkeypatch.setattr(module, "DEAR_SECONDS", 0.0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_is_kept_in_a_step_at_its_end_and_through_a_resume(job_of, kind):
    job = job_of(Holder, kind)
    found = [job.call("use") for _ in range(3)]
    assert job.kill() == "identical"
    found.append(job.call("use"))
    job.commit(0)
    assert job.kill() == "identical"
    found.append(job.call("use"))
    job.commit(1)
    job.call("use")
    job = job_of(Holder, kind)
    assert (job.step, [*found, job.call("use")]) == (2, undisturbed(kind, 6))
    assert len(RAN) == 7 or kind not in MENDED


@pytest.mark.parametrize("kind", ["numpy", "nested", "array row", "iterator"])
def test_a_method_that_is_known_to_change_something_needs_no_look(job_of, no_allowance, kind):
    job = job_of(Holder, kind)
    found = [job.call("use") for _ in range(4)]
    job.kill()
    assert [*found, job.call("use")] == undisturbed(kind, 5)


@pytest.mark.parametrize("kind", ["counter", "array row"])
def test_a_call_that_raises_keeps_its_change(job_of, kind):
    job = job_of(Holder, kind)
    with pytest.raises(KeyError):
        job.call("use", True, 0.0, KeyError())
    assert (job.kill(), job.call("use")) == ("identical", 2)


def change_late(job):
    for _ in range(5):
        job.call("use", False)
    job.call("use")


@pytest.mark.parametrize("kind", ["counter", "array row"])
def test_a_late_change_that_no_look_has_seen_is_replayed(job_of, no_allowance, kind):
    change_late(job := job_of(Holder, kind))
    assert (job.kill(), job.call("use")) == (None, 2)
    job.commit(0)
    assert (job.kill(), job.call("use")) == ("identical", 3)


@pytest.mark.parametrize("kind", ["counter", "array row"])
def test_a_late_change_is_found_at_the_steps_end(job_of, no_allowance, kind):
    change_late(job := job_of(Holder, kind))
    job.commit(0)
    RAN.clear()
    assert (job.kill(), RAN) == ("identical", [])
    assert job_of(Holder, kind).call("use") == 2


@pytest.mark.parametrize("kind", ["counter", "array row"])
def test_a_late_change_that_training_has_used_costs_no_step(job_of, no_allowance, kind):
    change_late(job := job_of(Holder, kind))
    job.call("train"), job.commit(0)
    assert (job.kill(), job.call("look"), job.call("use")) == ("identical", [2, 2], 3)


def test_unchecked_calls_that_change_nothing_end_as_identical(job_of, no_allowance):
    job = job_of(Holder, "counter")
    job.call("look"), job.call("look")
    assert job.kill() == "identical"
    job.call("look"), job.call("look"), job.commit(0)
    RAN.clear()
    assert (job.kill(), RAN) == ("identical", [])


def test_a_dear_call_is_neither_hashed_each_time_nor_replayed_nor_vouched_for(
    job_of, no_allowance, dear, monkeypatch
):
    job, digests, digest = job_of(Holder, "nested"), itertools.count(), UserObject.digest
    monkeypatch.setattr(UserObject, "digest", lambda *args: (next(digests), digest(*args))[1])
    found = [job.call("use") for _ in range(5)]
    assert next(digests) == 1
    assert (job.kill(), len(RAN)) == (None, 5)
    assert [*found, job.call("use")] == undisturbed("nested", 6)


def test_a_dear_call_that_changes_a_tensor_is_loaded_from_the_fast_tier(job_of, monkeypatch):
    monkeypatch.setattr("raykeep.actor.saving.copier.Copier._is_dear", lambda *_: True)
    job = job_of(Holder, "tensor row", tier=TierSettings())
    job.call("use"), job.call("use")
    assert (job.kill(), RAN, job.call("use")) == ("identical", ["use"] * 3, 3)


class Exporter(raykeep.KeptActor):
    def __init__(self):
        self.steps, self.table = 0, numpy.zeros(2)

    def train(self):
        self.steps += 1

    @raykeep.readonly
    def export(self, path, change):
        RAN.append("export")
        self.table += change
        path.write_text(str(self.steps))


@pytest.mark.parametrize(("changes", "replayed"), [([1, 0, 0], 0), ([1, 1, 0], 2)])
def test_a_replay_leaves_no_older_file_than_the_last_call_wrote(
    job_of, tmp_path, changes, replayed
):
    job = job_of(Exporter)
    for change in changes:
        job.call("train"), job.call("export", tmp_path / "steps", change)
    assert (job.kill(), (tmp_path / "steps").read_text()) == ("identical", "3")
    assert len(RAN) - len(changes) == replayed
    job.call("train"), job.call("export", tmp_path / "steps", 0)
    assert (job.kill(), (tmp_path / "steps").read_text()) == ("identical", "4")


class Generating(raykeep.KeptActor):
    def __init__(self, path):
        import peft
        import transformers

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(path, pad_token="<end>")
        model = transformers.AutoModelForCausalLM.from_pretrained(path)
        self.model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))

    @raykeep.readonly
    def generate(self):
        RAN.append("generate")
        prompts = self.tokenizer(["What is 1", "What"], return_tensors="pt", padding=True)
        with self.model.eval().disable_adapter():
            self.model(prompts.input_ids)
        return self.model.generate(prompts.input_ids, max_new_tokens=3, top_k=0).tolist()

    def train(self):
        self.tokenizer("What", truncation=True, max_length=2), self.model.train()


@pytest.mark.slow
def test_a_real_models_generation_is_not_made_again(job_of, tmp_path):
    from tests.support.tiny_model import write_tiny_model

    job = job_of(Generating, write_tiny_model(tmp_path / "model"))
    for method in ("generate", "train", "generate", "train", "generate"):
        job.call(method)
    assert (job.kill(), len(RAN)) == (None, 3)
    assert "_tokenizer.pickled may not be as it was, though the rest" in job.recoveries[0][1]


def test_what_a_call_has_done_outside_is_not_done_again(job_of):
    job = job_of(Holder, "array row")
    for _ in range(3):
        job.call("use_outside")
    assert (job.kill(), job.call("use"), RAN.count("outside")) == ("identical", 4, 3)


@pytest.mark.parametrize("kind", ["counter", "array row"])
def test_a_push_keeps_its_change_and_is_not_replayed(job_of, kind):
    job = job_of(Holder, kind)
    job.call("push"), job.call("push")
    assert (job.kill(), job.call("use"), RAN.count("push")) == ("identical", 3, 2)


def test_a_change_that_costs_a_save_each_time_is_warned_of_once(job_of):
    job = job_of(Holder, "array row")
    for step in range(5):
        job.call("push"), job.commit(step)
    (warning,) = read_warnings(job.folder)
    assert warning.text.startswith("actor: read-only calls of push change held again and again")


def test_a_change_beside_a_background_save_is_kept(job_of, monkeypatch):
    job, may_write = job_of(Holder, "array row"), threading.Event()
    write, change = commit.write_shards, KINDS["array row"][1]

    def write_after_the_change(*args, **kwargs):
        may_write.wait()
        return write(*args, **kwargs)

    def change_and_let_it_write(table):
        return change(table), may_write.set()

    job.call("train")
    monkeypatch.setattr(commit, "write_shards", write_after_the_change)
    monkeypatch.setattr(job.process, "finish_any_save", lambda: None)
    monkeypatch.setitem(KINDS, "array row", (KINDS["array row"][0], change_and_let_it_write))
    assert job.process.services.saves.at_step_end(Snapshot.NEEDED)
    assert job.call("use")[0] == 2
    monkeypatch.setitem(KINDS, "array row", (KINDS["array row"][0], change))
    assert (job.kill(), job.call("use")) == ("identical", 3)


def test_a_retried_call_makes_its_change_once(job_of):
    job = job_of(Holder, "counter")
    job.call("use", header=(header := job.header("use")))
    job.kill()
    assert (job.call("use", header=header), job.call("use")) == (1, 2)


class Engine(raykeep.KeptActor):
    transient = ("weights",)

    def __init__(self):
        self.cursor = 0

    @raykeep.latest
    def load(self, weights):
        self.weights = weights

    @raykeep.readonly
    def generate(self):
        self.cursor += 1
        return self.weights, self.cursor

    @raykeep.readonly
    def connect(self):
        self.reader = (line for line in threading.enumerate())


def test_a_cursor_is_kept_between_latest_calls_that_are_left_out(job_of, no_allowance):
    job = job_of(Engine)
    for weights in "ab":
        job.call("load", weights), job.call("generate")
    job.call("load", "c")
    job.kill()
    assert job.call("generate") == ("c", 3)


def test_what_cannot_be_saved_is_refused_by_its_path(job_of):
    job = job_of(Engine)
    with pytest.raises(Unsaveable, match=r"Engine\.reader.*transient"):
        job.call("connect")


class Mapped(raykeep.KeptActor):
    def __init__(self, path):
        self.table, self.rows = numpy.memmap(path, float, "r+"), iter(list(range(9)))

    @raykeep.readonly
    def write(self):
        self.table[0] += 1
        return self.table[0], next(self.rows)


def test_a_write_to_a_mapped_file_is_not_made_twice(job_of, tmp_path):
    numpy.zeros(9).tofile(tmp_path / "table")
    job = job_of(Mapped, tmp_path / "table")
    job.call("write"), job.call("write"), job.kill()
    assert job.call("write") == (3, 2)
