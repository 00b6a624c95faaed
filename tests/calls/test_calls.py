"""A kept actor's handle behaves as a Ray actor's does, through deaths too."""

import asyncio
import copy
import os
import pickle
import random
import threading
import time

import numpy
import pytest
import ray

import raykeep
from raykeep.calls.messages import Arguments, Header
from tests.support.faults import wait_for
from tests.support.runs import incidents, kill_actor

pytestmark = pytest.mark.usefixtures("cluster", "no_copies")


class Box(raykeep.KeptActor):
    def __init__(self, *items):
        self.items = list(items)

    def put(self, item):
        self.items.append(item)
        return self.items

    def put_and_raise(self, item):
        self.items.append(item)
        raise KeyError(item)

    def consume(self, items):
        self.items.append(items.pop())

    def scale(self, array):
        self.items.append("tried")
        array *= 2
        self.items.append(array.tolist())

    def put_all(self, refs):
        self.items += ray.get(refs)

    def put_time(self):
        return time.time()

    def pair(self):
        return len(self.items), self.items

    def return_a_lock(self):
        return threading.Lock()

    def stream(self):
        yield 1

    @raykeep.readonly
    def wait_for(self, path):
        wait_for(path.exists, path)

    @raykeep.readonly
    def look(self):
        return self.items


@pytest.fixture
def box(run_dir):
    with raykeep.start(run_dir):
        yield Box.options(name="box").remote()


def look_after_a_death(box, run_dir):
    before = ray.get(box.look.remote())
    kill_actor(run_dir, "box")
    assert ray.get(box.look.remote()) == before
    return before


@ray.remote(num_cpus=0)
def slowly(value, path):
    wait_for(path.exists, path)
    return value


@ray.remote(num_cpus=0)
def failing():
    raise ValueError("no argument")


def test_refs_work_with_wait_gather_and_as_arguments(box, run_dir, tmp_path):
    first = box.put.remote(item=slowly.remote("slow", tmp_path / "go"))
    second = box.put.remote(ray.put("quick"))
    assert isinstance(first, ray.ObjectRef)
    assert ray.wait([first, second], timeout=0.3)[0] == []
    (tmp_path / "go").touch()

    async def both():
        return await asyncio.gather(first, second)

    # The first result is the actor's own list, as it was before the second call changed it.
    assert asyncio.run(both()) == [["slow"], ["slow", "quick"]]
    count, _ = box.pair.options(num_returns=2).remote()
    box.put_all.remote([count, ray.put("nested")])
    assert look_after_a_death(box, run_dir) == ["slow", "quick", 2, "nested"]


def test_an_exception_reaches_the_caller_and_its_changes_are_kept(box, run_dir):
    with pytest.raises(KeyError, match="in put_and_raise") as caught:
        ray.get(box.put_and_raise.remote("x"))
    assert isinstance(caught.value, ray.exceptions.RayTaskError)
    with pytest.raises(TypeError, match="lock"):
        ray.get(box.return_a_lock.remote())
    with pytest.raises(TypeError, match="missing 1 required"):
        ray.get(box.put.remote())
    assert look_after_a_death(box, run_dir) == ["x"]


def test_replay_gets_arguments_as_the_first_call_did(box, run_dir):
    box.consume.remote([1, 2])
    box.scale.remote(numpy.ones(2))
    with pytest.raises(ValueError, match="read-only"):
        ray.get(box.scale.remote(ray.put(numpy.ones(2))))
    assert look_after_a_death(box, run_dir) == [2, "tried", [2.0, 2.0], "tried"]


def test_calls_that_never_arrive_do_not_block_later_ones(box, run_dir, tmp_path):
    busy = box.wait_for.remote(tmp_path / "go")
    broken = box.put.remote(failing.remote())
    unsent = box.put.remote(slowly.remote("unsent", tmp_path / "go"))
    queued = box.put.remote("queued")
    last = box.put.remote("last")
    for ref in (unsent, queued):
        ray.cancel(ref, recursive=False)
        with pytest.raises(ray.exceptions.TaskCancelledError):
            ray.get(ref)
    (tmp_path / "go").touch()
    assert ray.get([busy, last]) == [None, ["last"]]
    with pytest.raises(ValueError, match="no argument"):
        ray.get(broken)
    assert look_after_a_death(box, run_dir) == ["last"]


def test_an_old_call_that_ray_makes_again_takes_no_second_effect(box):
    from raykeep.calls import stream

    for item in "abc":
        ray.get(box.put.remote(item))
    ray.get([box.look.remote(), box.look.remote()])
    ray.get(box.put.remote("d"))
    address = box._raykeep_address
    raw = ray.get_actor(address.name, address.namespace)

    def again(number, method, *args):
        header = Header(stream.stream_to(address)._caller, number, method)
        return ray.get(raw.call.remote((header, Arguments.of(args, {}).packed)))

    assert again(0, "put", "a") == ["a"]
    with pytest.raises(raykeep.RaykeepError, match="old call of look is lost"):
        again(3, "look")
    assert ray.get(box.look.remote()) == list("abcd")


def test_copies_of_a_handle_do_not_collide(box):
    copies = [box, pickle.loads(pickle.dumps(box)), copy.deepcopy(box), ray.get(ray.put(box))]
    refs = [each.put.remote(n) for n, each in enumerate(copies * 2)]
    assert ray.get(refs)[-1] == list(range(8))


def test_a_result_that_holds_a_time_is_no_alarm(box, run_dir):
    box.put_time.remote()
    look_after_a_death(box, run_dir)
    expected = "identical", "restored step 0 and replayed 1 call; no step lost"
    assert incidents(run_dir, "check", "done") == [expected]


def test_misuse_is_named(box):
    with pytest.raises(AttributeError, match="no method 'absent'"):
        box.absent.remote()
    with pytest.raises(TypeError, match=r"put\.remote"):
        box.put(1)
    with pytest.raises(raykeep.RaykeepError, match="stream is a generator"):
        box.stream.remote()
    with pytest.raises(raykeep.RaykeepError, match="not retry_exceptions"):
        box.put.options(retry_exceptions=True)
    with pytest.raises(TypeError, match="lock"):
        box.put.remote(threading.Lock())
    with pytest.raises(raykeep.RaykeepError, match="already has an actor named 'box'"):
        Box.options(name="box").remote()
    with pytest.raises(raykeep.RaykeepError, match="cannot take the option lifetime"):
        Box.options(lifetime="detached").remote()
    assert ray.get(box.put.remote(1)) == [1]


def test_a_handle_is_of_no_use_after_its_run(run_dir):
    with raykeep.start(run_dir):
        box = Box.remote(ray.put("given"), numpy.zeros(100_000).tobytes())
        assert ray.get(box.look.remote())[0] == "given"
    with pytest.raises(raykeep.RaykeepError, match="its run has ended"):
        box.look.remote()
    with pytest.raises(raykeep.RaykeepError, match=r"inside `with raykeep\.start"):
        Box.remote()


class Meeting(raykeep.KeptActor):
    transient = ("inside", "full")

    def __init__(self):
        random.seed(0)
        self.inside = 0
        self.full = asyncio.Semaphore(0)
        self.log = []

    @raykeep.readonly
    async def attend(self):
        self.inside += 1
        for _ in range(3 * (self.inside == 3)):  # the third lets all three go on
            self.full.release()
        await self.full.acquire()
        await asyncio.sleep(0.05)
        self.inside -= 1
        return len(self.log)

    async def change(self):
        alone = self.inside == 0
        await asyncio.sleep(0.01)
        self.log.append((alone and self.inside == 0, random.random()))
        return self.log

    @raykeep.readonly
    async def linger(self, path):
        path.touch()
        await asyncio.Event().wait()

    def own_loop(self):
        return asyncio.run(asyncio.sleep(0, os.getpid()))


def test_async_reads_overlap_and_a_change_runs_alone(run_dir, tmp_path):
    with raykeep.start(run_dir):
        meeting = Meeting.options(name="meeting").remote()
        methods = [meeting.attend] * 3 + [meeting.change]
        results = ray.get([method.remote() for method in methods * 2])
        assert results[:3] + results[4:7] == [0, 0, 0, 1, 1, 1]
        pid = ray.get(meeting.own_loop.remote())
        endless = meeting.linger.remote(tmp_path / "inside")
        wait_for((tmp_path / "inside").exists, "the call to begin")
        ray.cancel(endless)
        assert len(ray.get(meeting.change.remote())) == 3
        kill_actor(run_dir, "meeting")
        assert ray.get(meeting.own_loop.remote()) != pid
        draws = random.Random(0)
        assert ray.get(meeting.change.remote()) == [(True, draws.random()) for _ in range(4)]
