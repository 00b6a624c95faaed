"""One wrong value anywhere in the kept state keeps a recovery from being `identical`."""

import array
import collections
import functools
import io
import itertools
import random
import re
from types import SimpleNamespace

import numpy
import pyarrow
import pytest
import tokenizers
import torch

import raykeep
from raykeep.actor.checking import fingerprinter
from raykeep.checkpoint import sketch
from raykeep.checkpoint.scanner import Scanner
from raykeep.checkpoint.tensors import TensorSource
from raykeep.errors import Diverged
from raykeep.state import digest
from raykeep.state.digest_walker import STRICT
from raykeep.state.live_objects import LiveObjects
from tests.support.local_job import LocalJob
from tests.support.pretend_cuda import Cuda, on_device

WORLD = SimpleNamespace(value=1)
BIG = 700_000


def put(container, key, value):
    container[key] = value
    return container


def nested(value, depth=60):
    return nested([value], depth - 1) if depth else value


def with_a_gradient(value):
    (weight := torch.zeros(BIG, requires_grad=True)).grad = put(torch.zeros(BIG), 7, value)
    return weight


KINDS = {
    "tensor": lambda v: put(torch.zeros(BIG), 7, v),
    "bfloat16": lambda v: put(torch.zeros(2 * BIG, dtype=torch.bfloat16), 7, v),
    "integers": lambda v: put(torch.zeros(BIG, dtype=torch.int64), 7, v),
    "transposed": lambda v: put(torch.zeros(700, 1000).T, (3, 7), v),
    "gradient": with_a_gradient,
    "sparse": lambda v: put(torch.zeros(99), 7, v).to_sparse(),
    "array": lambda v: put(numpy.zeros(BIG), 7, v),
    "array with gaps": lambda v: put(numpy.zeros((BIG, 2))[:, 0], 7, v),
    "records": lambda v: put(numpy.zeros(BIG, "i2,f8,U1"), 7, (v, v, "a")),
    "objects": lambda v: put(numpy.zeros(99, object), 7, v),
    "bytearray": lambda v: put(bytearray(3 * BIG), 7, v),
    "text": lambda v: "a" * 7 + str(v) + "a" * 3 * BIG,
    "list": lambda v: put([0] * 60_000, 7, v),
    "set": lambda v: {-v, *range(60_000)},
    "key": lambda v: {-v: 0} | dict.fromkeys(range(60_000)),
    "rows": lambda v: put([{"a": 0} for _ in range(1000)], 7, {"a": v}),
    "buffer": lambda v: collections.deque(torch.full((2,), v * (n == 7)) for n in range(2100)),
    "many objects": lambda v: [[[[0], [v * (a == 110)]] for _ in range(99)] for a in range(120)],
    "deep": nested,
    "array.array": lambda v: array.array("i", [0, v]),
    "stream": lambda v: io.BytesIO(bytes([v])),
    "frame": lambda v: pyarrow.table({"a": put(numpy.zeros(BIG), 7, v)}),
    "expanded": lambda v: put(torch.zeros(99), 7, v).expand(1 << 33, 99),
    "requires_grad": lambda v: torch.zeros(2, requires_grad=v == 1),
    "sets in rows": lambda v: put([{"a", "b"} for _ in range(1000)], 7, {v}),
    "counter": itertools.count,
    "iterator": lambda v: iter([v]),
}


class Holder(raykeep.KeptActor):
    def make(self, kind):
        self.value = KINDS[kind](WORLD.value)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_compared_whole(run_dir, monkeypatch, kind):
    with LocalJob(run_dir, Holder) as job:
        job.begin(), job.call("make", kind), job.commit(0)
        assert job.kill() == "identical"
        monkeypatch.setattr(WORLD, "value", 2)
        with pytest.raises(Diverged, match="value"):
            job.kill()
    monkeypatch.setattr(WORLD, "value", 1)
    job.folder.fallback.unlink()
    with LocalJob(run_dir, Holder) as job:
        job.begin(), job.actors.save(job.actors.names)
        assert job.kill() == "identical"


def test_a_step_end_has_the_digest_that_no_call_could_afford(run_dir, monkeypatch):
    monkeypatch.setattr(fingerprinter, "_MOST_CREDIT", 1e-9)
    monkeypatch.setattr(fingerprinter, "_SHARE_OF_THE_TIME", 0.0)
    with LocalJob(run_dir, Holder) as job:
        job.begin(), job.call("make", "tensor")
        assert job.kill() is None
        assert "no step lost" not in job.recoveries[0][1]
        job.commit(0)
        monkeypatch.setattr(WORLD, "value", 2)
        with pytest.raises(Diverged, match="value differs"):
            job.kill()


class Cached(raykeep.KeptActor):
    def __init__(self):
        self.model, self.steps = torch.nn.Module(), 0
        self.model.register_buffer("cache", torch.zeros(2), persistent=False)

    def train(self):
        self.steps += 1
        self.model.cache += WORLD.value

    @raykeep.readonly
    def generate(self):
        self.model.cache += 1


def test_a_cache_that_a_read_only_call_fills_is_kept(run_dir):
    with LocalJob(run_dir, Cached) as job:
        job.begin(), job.call("generate"), job.call("train")
        assert job.kill() == "identical"


def test_a_cache_that_differs_costs_no_step_and_is_not_called_identical(run_dir, monkeypatch):
    with LocalJob(run_dir, Cached) as job:
        job.begin(), job.call("train")
        monkeypatch.setattr(WORLD, "value", 2)
        assert job.kill() is None
        assert "model.cache may not be as it was" in job.recoveries[0][1]


class Indexed:
    """It pickles as its path, as a data set does whose rows are in a file."""

    def __init__(self):
        self.path, self.rows = "rows.arrow", numpy.zeros(BIG)

    def __getstate__(self):
        return {"path": self.path}


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_data_that_no_checkpoint_holds_is_not_read(tmp_path):
    numpy.save(tmp_path / "rows.npy", numpy.zeros(BIG))
    mapped = torch.from_numpy(numpy.load(tmp_path / "rows.npy", mmap_mode="r"))
    found = digest_of(mapped=mapped, indexed=Indexed()).entries
    assert list(found) == [(STRICT, "indexed", "pickled")]


class Prioritised(list):
    pass


def with_attribute(owner, value):
    owner.priority = value
    return owner


def tokenizer(value):
    (made := tokenizers.Tokenizer(tokenizers.models.BPE())).enable_truncation(value)
    return made


LOOSE_KINDS = {
    "a list's attribute": lambda v: with_attribute(Prioritised(), v),
    "a tensor's attribute": lambda v: with_attribute(torch.zeros(2), v),
    "partial": lambda v: functools.partial(max, v),
    "default": lambda v: lambda given=v: given,
    "bound method": lambda v: random.Random(v).random,
    "tokenizer": tokenizer,
}


@pytest.mark.parametrize("kind", LOOSE_KINDS)
def test_a_difference_that_a_read_only_call_could_have_made_is_named(run_dir, monkeypatch, kind):
    monkeypatch.setitem(KINDS, kind, LOOSE_KINDS[kind])
    with LocalJob(run_dir, Holder) as job:
        job.begin(), job.call("make", kind)
        assert job.kill() == "identical"
        monkeypatch.setattr(WORLD, "value", 2)
        assert job.kill() is None
        assert re.search(r"; value\S* may not be as it was", job.recoveries[1][1])


def digest_of(**attributes):
    return digest.take(SimpleNamespace(**attributes), LiveObjects(hold=False), Scanner(1 << 26), {})


def test_a_transient_path_elsewhere_changes_no_entry():
    class Edited(SimpleNamespace):
        transient = ("holder.stream",)

    state = {"rows": list(range(2000)), "holder": {"stream": None}}
    edited = digest.take(Edited(**state), LiveObjects(hold=False), Scanner(1 << 26), {})
    assert edited.entries[STRICT, "rows"] == digest_of(**state).entries[STRICT, "rows"]


def test_a_digest_waits_for_a_device_and_for_an_offload():
    wanted = torch.rand(20 * BIG // 4)
    expected = digest_of(weights=wanted).entries
    with Cuda() as cuda:
        assert (
            digest_of(weights=on_device(torch.zeros_like(wanted)).add_(wanted)).entries == expected
        )
        offloaded = cuda.pinned_like(wanted).copy_(on_device(wanted), non_blocking=True)
        assert digest_of(weights=offloaded).entries == expected
        assert list(cuda.pinned) == [offloaded.data_ptr()]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_sketches_are_as_far_apart_as_their_tensors(dtype):
    draw, zeros = torch.Generator().manual_seed(0), torch.zeros(1024, 1024)
    column, row = torch.randn(1024, 1, generator=draw), torch.randn(1024, generator=draw)
    changes = [torch.randn(1024, 1024, generator=draw), column * row, zeros + 1, zeros + row]
    changes += [put(put(zeros.clone(), 3, row), 259, -row), put(zeros.clone(), (9, 9), 1.0)]
    for change in changes:
        (scan,) = Scanner(1 << 26).scan([TensorSource(change.to(dtype))])
        assert 0.1 < numpy.linalg.norm(scan.sketch) / change.norm() < 4


def test_the_sketch_is_the_same_in_every_release():
    values = numpy.arange(100_000, dtype=numpy.float64)
    found = sketch.joined([sketch.of_segment(values.data.cast("B"), "float64")] * 2)
    assert found[:2].tolist() == pytest.approx([3618538.254878541, 91801.65456899197], rel=1e-9)
