"""Saves, loads and patches on a stand-in for CUDA's streams, as each release of torch has them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

import raykeep
from raykeep import checkpoint
from raykeep.actor.saving.copier import Copier
from raykeep.check.members import of_tensor
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.reuse import segment_sums
from raykeep.checkpoint.staging import MIB, Buffer
from raykeep.checkpoint.tensors import TensorSource
from raykeep.fast_tier.client import TierSettings
from raykeep.state import fingerprint
from raykeep.state.full_hashes import fingerprints_of
from raykeep.state.surroundings import signer_for
from tests.support.local_job import LocalJob
from tests.support.pretend_cuda import INSTALLED, STREAMS, Cuda, on_device, plain
from tests.support.states import assert_same


@pytest.fixture(params=STREAMS)
def cuda(request):
    """The test computes on its own stream, which the I/O threads' default one does not await."""
    with Cuda(request.param) as cuda, torch.cuda.stream(cuda.Stream()):
        yield cuda


def values(seed=0):
    matrix = torch.randn(700, 1000, generator=torch.Generator().manual_seed(seed))
    return {"whole": matrix, "turned": matrix[:50].T.clone(), "one": matrix.sum()}


def yet_to_be_computed(wanted):
    state = {name: on_device(torch.zeros_like(each)) for name, each in wanted.items()}
    for name, each in state.items():
        each.add_(wanted[name])
    return state


def as_a_kernel_sees(state):
    torch.cuda.current_stream().synchronize()
    return {name: plain(each) for name, each in state.items()}


def test_the_stand_in_can_be_entered_if_the_installed_stream_can():
    assert hasattr(STREAMS[INSTALLED], "__enter__") == hasattr(torch.Stream, "__enter__")


@pytest.mark.parametrize("refuses_to_pin", [False, True])
def test_a_save_has_what_the_device_has_yet_to_compute(cuda, tmp_path, refuses_to_pin):
    cuda.refuses_to_pin, own = refuses_to_pin, torch.cuda.current_stream()
    checkpoint.save(yet_to_be_computed(values()), tmp_path / "saved", "1MiB")
    assert_same(checkpoint.load({}, tmp_path / "saved"), values())
    assert (cuda.pinned, torch.cuda.current_stream()) == ({}, own)


def test_a_save_on_another_thread_has_it_too(cuda):
    source = TensorSource(yet_to_be_computed(values())["whole"])
    with ThreadPoolExecutor() as thread:
        sums = thread.submit(lambda: [*segment_sums(source, Buffer(MIB))]).result()
    assert sums == [*segment_sums(TensorSource(values()["whole"]), Buffer(MIB))]


def test_two_threads_copy_from_the_device_at_once(cuda):
    source = TensorSource(yet_to_be_computed(values())["whole"])
    cuda.before_a_copy = threading.Barrier(2, timeout=10).wait

    def first_sum(_):
        found = next(segment_sums(source, Buffer(MIB)))
        return found, torch.cuda.current_stream()

    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(first_sum, range(2)))
    wanted = next(segment_sums(TensorSource(values()["whole"]), Buffer(MIB)))
    assert found == [(wanted, cuda.default_stream)] * 2


def test_a_save_that_fails_leaves_no_copy_under_way(cuda, tmp_path):
    state = {"turned": on_device(torch.ones(700, 1000).T)}  # which takes two copies a buffer
    cuda.before_a_copy = Mock(side_effect=[None, torch.OutOfMemoryError])
    with pytest.raises(torch.OutOfMemoryError):
        checkpoint.save(state, tmp_path / "saved", "1MiB")
    assert cuda.pinned == {}


def test_a_cast_on_the_way_out_has_it_too(cuda):
    source = TensorSource(yet_to_be_computed(values())["whole"], "bfloat16")
    wanted = TensorSource(values()["whole"].bfloat16())
    assert [*segment_sums(source, Buffer(MIB))] == [*segment_sums(wanted, Buffer(MIB))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_load_comes_after_earlier_kernels_and_before_later_ones(cuda, tmp_path, dtype):
    checkpoint.save(values(), tmp_path / "saved")
    state = yet_to_be_computed({name: each.to(dtype) for name, each in values(1).items()})
    checkpoint.load(state, tmp_path / "saved", "4MiB")
    assert_same(as_a_kernel_sees(state), {name: each.to(dtype) for name, each in values().items()})


def being_offloaded(cuda, wanted):
    return {
        name: cuda.pinned_like(each).copy_(on_device(each), non_blocking=True)
        for name, each in wanted.items()
    }


def test_a_save_waits_for_an_offload_that_is_under_way(cuda, tmp_path):
    checkpoint.save(being_offloaded(cuda, values()), tmp_path / "saved")
    assert_same(checkpoint.load({}, tmp_path / "saved"), values())


def test_a_load_is_not_overwritten_by_an_offload_that_was_under_way(cuda, tmp_path):
    checkpoint.save(values(), tmp_path / "saved")
    state = checkpoint.load(being_offloaded(cuda, values(1)), tmp_path / "saved")
    assert_same(as_a_kernel_sees(state), values())


READERS = {
    "fingerprint": lambda state: fingerprint.of_value("state", state),
    "whole hash": fingerprints_of,
    "walker": lambda state: of_tensor(state["whole"]).own,
    "signature": lambda state: signer_for(Publisher)(state),
}


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_whatever_reads_the_state_waits_for_an_offload(cuda, reader):
    state = being_offloaded(cuda, values())
    at_once = reader(state)
    torch.cuda.current_stream().synchronize()
    assert at_once == reader(state)


class Offloader(raykeep.KeptActor):
    """As verl's ranks do, it returns from a call while its state is on the way to the host."""

    transient = ("tests.support.pretend_cuda:*",)

    def __init__(self):
        self.state, self.calls = values(), 0

    def train(self):
        self.calls += 1
        self.state = being_offloaded(Cuda.running, values(self.calls))

    @raykeep.readonly
    def arrived(self):
        return as_a_kernel_sees(self.state)


@pytest.mark.parametrize(("is_dear", "replayed"), [(False, 2), (True, 0)])
def test_a_recovery_has_what_a_call_was_still_offloading(tmp_path, monkeypatch, is_dear, replayed):
    monkeypatch.setattr(Copier, "_is_dear", lambda _, record: is_dear and record.method == "train")
    tier = TierSettings() if is_dear else None
    with Cuda(), LocalJob(tmp_path / "run", Offloader, tier=tier) as job:
        job.begin()
        job.call("train")
        job.call("train")
        job.commit(0)
        assert job.kill() == "identical"
        assert f"replayed {replayed} calls" in job.recoveries[0][1]
        assert_same(job.call("arrived"), values(2))


class Publisher(raykeep.KeptActor):
    transient = ("state",)

    def __init__(self):
        self.state = yet_to_be_computed(values())

    def train(self):
        self.state["whole"][::50, 0].add_(1)
        return raykeep.publish(self.state, keep=3)


def test_versions_are_published_and_loaded_as_patches(cuda, tmp_path, monkeypatch):
    wanted, reader = values(), yet_to_be_computed(values(1))
    with LocalJob(tmp_path / "run", Publisher) as job:
        job.begin()
        for number in range(3):
            version = job.call("train")
            wanted["whole"][::50, 0] += 1
            stored = Checkpoint(job.folder.versions / version.name)
            assert {len(each.patches) for each in stored.manifest.shards.values()} == {number}
            assert_same(version.load({}), wanted)
            with monkeypatch.context() as only_the_patch:
                if number:
                    only_the_patch.delattr(Checkpoint, "_read_piece")
                version.load(reader)
            assert_same(as_a_kernel_sees(reader), wanted)
