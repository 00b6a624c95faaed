"""What a call does outside its actor is done once, and its replay gets the same answers."""

import os
import threading

import pytest
import ray
import torch
from ray.util.queue import Queue

import raykeep
from tests.support.faults import wait_for
from tests.support.runs import incidents, kill_actor, status

pytestmark = pytest.mark.usefixtures("no_copies")


@ray.remote(num_cpus=0)
class Service:
    def __init__(self):
        self.heard = []

    def hear(self, value):
        self.heard.append(value)
        if value == "bad":
            raise ValueError(value)
        return len(self.heard)

    def all(self):
        return self.heard


@ray.remote(num_cpus=0)
def fresh_number(gate=None):
    if gate is not None:
        wait_for(gate.exists, "the test")
    return int.from_bytes(os.urandom(2), "big")


def append_line(path, text):
    with path.open("a") as file:
        file.write(text)
    if text == "!":
        raise KeyError(text)
    return torch.rand(()) + path.stat().st_size


class Consumer(raykeep.KeptActor):
    transient = ("faults", "child")

    def __init__(self, queue, service, faults):
        self.queue, self.service, self.faults = queue, service, faults
        self.seen, self.child = torch.zeros(0), Service.remote()

    def note(self, *values):
        self.seen = torch.cat([self.seen, torch.tensor(values)])

    def consume(self, path):
        item, size = self.queue.get(), raykeep.once(append_line, path, "x")
        self.faults.trip(f"consumed-{item}")
        self.service.hear.remote(item)  # which nobody awaits
        with pytest.raises(KeyError):
            raykeep.once(append_line, path, "!")
        with pytest.raises(ValueError, match="bad"):
            ray.get(self.service.hear.remote("bad"))
        self.note(item, size, torch.rand(()), ray.get(fresh_number.remote()))
        return ray.get(self.child.hear.remote(item))

    async def consume_async(self):
        self.note(await self.queue.get_async())

    def prefetch(self, gate):
        self.ahead = fresh_number.remote(gate)

    def use(self):
        self.note(ray.get(self.ahead))

    def keep(self, handle):
        self.parts = {"server": handle}

    def read_a_lock(self):
        raykeep.once(threading.Lock)

    @raykeep.readonly
    def look(self):
        return self.seen.tolist()


def test_a_replay_takes_nothing_twice_and_sends_nothing_twice(cluster, run_dir, faults, tmp_path):
    queue, service = Queue(actor_options={"num_cpus": 0}), Service.remote()
    queue.put_nowait_batch(list(range(5)))
    faults.arm("consumed-1")
    with raykeep.start(run_dir):
        consumer = Consumer.options(name="consumer").remote(queue, service, faults)
        # Its own child dies with it, and so is told everything again.
        assert ray.get([consumer.consume.remote(tmp_path / "log") for _ in range(3)]) == [1, 2, 3]
        ray.get([consumer.consume_async.remote(), consumer.prefetch.remote(tmp_path / "go")])
        kill_actor(run_dir, "consumer")  # with the task still running
        (tmp_path / "go").touch()
        consumer.use.remote()
        before = ray.get(consumer.look.remote())
        kill_actor(run_dir, "consumer")
        assert ray.get(consumer.look.remote()) == before
        with pytest.raises(raykeep.RaykeepError, match="returns cannot be journalled"):
            ray.get(consumer.read_a_lock.remote())
    assert (before[0:12:4], before[12], queue.get_nowait_batch(queue.size())) == ([0, 1, 2], 3, [4])
    assert (tmp_path / "log").read_text() == "x!" * 3
    assert ray.get(service.all.remote()) == [0, "bad", 1, "bad", 2, "bad"]
    assert incidents(run_dir, "check") == ["identical"] * 3


def test_once_is_an_ordinary_call_outside_an_actor():
    assert raykeep.once(max, [1, 3], key=lambda n: -n) == 1


def test_a_plain_handle_that_a_resume_could_not_use_is_refused_at_once(cluster, run_dir, faults):
    def job():
        with raykeep.start(run_dir) as run:
            consumer = Consumer.remote(None, None, faults)
            for _ in run.steps(1):
                consumer.keep.remote(Service.remote())  # which nobody awaits

    with pytest.raises(raykeep.RaykeepError, match=r"Consumer\.parts\.server: it is a handle to a"):
        job()
    assert status(run_dir)["step"] == 0
