"""Large arguments, results and refs: they are copied to no heap, and stored once."""

import os

import numpy
import pytest
import ray
import torch

import raykeep
from raykeep.calls.messages import Arguments
from raykeep.calls.serialization import pack, pack_in_place, unpack
from raykeep.util import memory
from tests.support.faults import wait_for
from tests.support.runs import cli, incidents, kill_actor

pytestmark = pytest.mark.usefixtures("cluster")
MIB = 1 << 20


def array(mib, value=1):
    return numpy.full(mib * MIB // 8, value, numpy.int64)


class Worker(raykeep.KeptActor):
    transient = ("peak",)

    def __init__(self):
        self.sums, self.table, self.refs = [], array(2), []

    def make(self, mib, value):
        self.sums.append(value)
        return {"batch": array(mib, value)}

    def spoil(self, batch):
        """It changes its argument at once, while the journal may still be reading."""
        batch = ray.get(batch[0]) if isinstance(batch, list) else batch
        values = batch["batch"]
        if isinstance(values, bytes) or not getattr(values, "flags", {"W": True})["W"]:
            self.sums.append(int(numpy.frombuffer(values, numpy.int64).sum()))
            return False
        values += 1
        self.sums.append(int(values.sum()))
        return True

    def read(self, batch):
        self.sums.append(int(batch["batch"].sum()))

    def count(self):
        self.table += 1
        return self.table

    def hold(self, count, mib):
        self.refs += [ray.put(torch.from_numpy(array(mib, n))) for n in range(count)]

    @raykeep.readonly
    def look(self):
        return self.table

    @raykeep.readonly
    def results(self):
        return self.sums, [int(ray.get(each)[-1]) for each in self.refs]

    @raykeep.readonly
    def watch(self):
        memory.trim()
        self.peak = memory.Peak().__enter__()

    @raykeep.readonly
    def extra_mib(self):
        self.peak.__exit__()
        return (self.peak.most - self.peak.before) / MIB


def payloads(run_dir):
    return list(run_dir.glob("actors/*/journal*/payloads/*"))


def test_a_method_may_change_a_large_argument_and_a_replay_gets_it_as_it_was(run_dir):
    with raykeep.start(run_dir, journal_limit="1GiB") as run:
        maker, worker = Worker.remote(), Worker.options(name="worker").remote()
        for _ in run.steps(1):
            made, tensor = maker.make.remote(20, 1), torch.from_numpy(array(20))
            batches = [{"batch": array(20)}, {"batch": tensor}, made, made, [made]]
            batches += [ray.put({"batch": tensor}), ray.put(batches[0])]
            batches += [{"batch": array(20).tobytes()}]
            changed = ray.get([worker.spoil.remote(each) for each in batches])
            assert (
                changed == [True] * 6 + [False] * 2
            )  # what `ray.put` holds is read-only, as in Ray
            kill_actor(run_dir, "worker")
            sums, _ = ray.get(worker.results.remote())
            assert sums == [len(tensor) * (1 + each) for each in changed]
            assert (ray.get(made)["batch"] == 1).all()
    assert incidents(run_dir, "check") == ["identical"]


def test_a_result_is_the_state_of_its_own_moment(run_dir):
    with raykeep.start(run_dir):
        worker = Worker.remote()
        refs = [each.remote() for _ in range(4) for each in (worker.look, worker.count)]
        found = ray.get(refs)
    assert [set(each.tolist()) for each in found] == [{n} for n in (1, 2, 2, 3, 3, 4, 4, 5)]
    assert all(each.flags.writeable for each in found)


def test_a_rollout_takes_no_heap_and_one_file_for_its_maker_and_all_ranks(run_dir):
    with raykeep.start(run_dir, journal_limit="1GiB") as run:
        maker, group = Worker.remote(), Worker.group(2)
        for _ in run.steps(1):
            ray.get(group.watch.remote())
            for batch in (
                maker.make.remote(48, 1),
                ray.put({"batch": array(48, 2)}),
                {"batch": array(48, 3)},
            ):
                ray.get(group.read.remote(batch))
            assert max(ray.get(group.extra_mib.remote())) < 16
            links = {path.stat().st_ino: path.stat().st_size // MIB for path in payloads(run_dir)}
            assert (len(payloads(run_dir)), list(links.values())) == (7, [48] * 3)


def test_payloads_go_with_their_segments_and_damage_to_one_is_found(run_dir):
    with raykeep.start(run_dir, keep=1) as run:
        worker = Worker.options(name="worker").remote()
        for step in run.steps(8):
            worker.read.remote({"batch": array(2, step)})
            run.checkpoint()
        assert len(payloads(run_dir)) + len(list(run_dir.glob(".leases/payloads/*.lock"))) <= 6
        ray.get(worker.read.remote({"batch": array(2, 9)}))
        with (newest := max(payloads(run_dir))).open("r+b") as file:
            file.seek(MIB)
            file.write(b"?")
        assert f"{newest.name} is damaged" in cli("verify", run_dir).stdout
        kill_actor(run_dir, "worker")
        with pytest.raises(raykeep.ActorLost, match=f"{newest.name} is damaged"):
            ray.get(worker.results.remote())


@pytest.mark.long
def test_refs_in_the_state_are_saved_and_restored_one_at_a_time(run_dir):
    with raykeep.start(run_dir, budget="4MiB") as run:
        worker = Worker.options(name="worker").remote()
        for _ in run.steps(1):
            worker.hold.remote(8, 36)
            worker.watch.remote()
            assert run.checkpoint()
            assert ray.get(worker.extra_mib.remote()) < 3 * 36  # Ray needs two to unpickle one
            kill_actor(run_dir, "worker")
            assert ray.get(worker.results.remote())[1] == list(range(8))


def test_a_caller_that_has_gone_leaves_no_answer_in_a_checkpoint(run_dir):
    @ray.remote(num_cpus=0, max_calls=1)
    def pull(worker):
        return os.getpid(), int(ray.get(worker.count.remote())[0])

    def saved_mib():
        ray.get(worker.read.remote({"batch": numpy.zeros(1)}))
        run.checkpoint()
        newest = max((run_dir / "actors/worker/checkpoints").iterdir())
        return sum(each.stat().st_size for each in newest.iterdir()) // MIB

    with raykeep.start(run_dir) as run:
        worker = Worker.options(name="worker").remote()
        assert [ray.get(pull.remote(worker))[1] for _ in range(3)] == [2, 3, 4]
        wait_for(lambda: saved_mib() == 2, "the answers to be dropped", timeout=30)


@pytest.mark.parametrize("size", [0, 3, MIB])
def test_a_tensor_that_was_packed_can_still_be_resized(size):
    tensor = torch.arange(size, dtype=torch.int16)
    assert unpack(pack_in_place(tensor)).equal(tensor)
    tensor.untyped_storage().resize_(0)


def test_a_servers_record_of_a_call_is_a_copy_of_its_inputs():
    tensor = torch.ones(MIB)
    packed = Arguments(pack(([None], {}, [0])), [tensor]).for_journal()
    tensor += 1
    assert Arguments(packed).open()[0][0].equal(torch.ones(MIB))
