import ctypes
import os
import re
import signal
import threading
import time

import pytest
import ray

import raykeep
from raykeep.rules.hangs import find_hang
from raykeep.store.nodes import ProcessSample
from tests.support.faults import wait_for
from tests.support.runs import incidents, status


def sighting(**fields):
    call = {"call": "c/1", "doing": "in train", "seconds": 100.0, "usual_seconds": 1.0}
    return ProcessSample("w", 1, 0, 1, **call | fields)


@pytest.mark.parametrize(
    ("seen", "limit", "tries", "restart"),
    [
        (sighting(seconds=9), None, 0, None),
        (sighting(usual_seconds=None, still_seconds=100), None, 0, None),
        (sighting(call=None, seconds=0), 5, 0, None),
        (sighting(), None, 0, False),
        (sighting(still_seconds=99), None, 0, True),
        (sighting(still_seconds=99), None, 1, False),
        (sighting(usual_seconds=None), 50, 0, True),
        (sighting(call=None, stopped_seconds=15), None, 0, True),
    ],
)
def test_only_a_limit_or_stillness_ends_a_call(seen, limit, tries, restart):
    hang = find_hang({"a": seen}, limit, 1e9, tries)
    assert (hang and hang.restart) == restart


def test_a_rank_is_not_ended_for_waiting_on_a_peer_that_works_or_recovers():
    waiting = sighting(still_seconds=99, collectives=8)
    seen = {"g/0": waiting, "g/1": sighting(collectives=7), "g/2": waiting}
    hang = find_hang(seen, None, 1e9, 0)
    assert (hang.actor, hang.restart) == ("g/1", False)
    assert hang.evidence[-1] == "2 ranks wait in collective 8 for g/1, which has begun 7"
    assert find_hang(seen, 50, 0.0, 0) is None


def spinning(**fields):
    stalled = {"seconds": 200, "stalled_seconds": 150, "collectives": 8, "in_collectives": True}
    return sighting(**stalled | {"is_busy": True} | fields)


@pytest.mark.parametrize(
    ("peer", "restart"),
    [
        (spinning(), True),
        (spinning(collectives=7), True),
        (spinning(collectives=7, is_busy=False, still_seconds=150), True),
        (spinning(collectives=7, call=None, seconds=0), True),
        (spinning(collectives=9, is_busy=False), True),  # it polls, with sleeps
        (spinning(collectives=7, is_busy=False), False),  # it waits for a task or a socket
        (spinning(is_busy=False), False),
        (spinning(collectives=7, stalled_seconds=2), False),  # it works
        (spinning(call=None, seconds=0), False),  # the first goes on alone after the collectives
    ],
)
def test_ranks_that_spin_are_ended_unless_one_has_a_reason_to_be_late(peer, restart):
    seen = {"g/0": spinning(), "g/1": peer}
    assert find_hang(seen, None, 1e9, 0).restart == restart
    assert not find_hang(seen, None, 1e9, 1).restart
    assert not find_hang(seen, None, 1e9, 0, unseen=["g/2"]).restart
    assert find_hang(seen, 100, 1e9, 0, unseen=["g/2"]).restart


def test_a_long_kernel_outside_any_collective_is_left_alone():
    alone = spinning(in_collectives=False)
    assert not find_hang({"g/0": alone, "g/1": alone}, None, 1e9, 0).restart
    assert not find_hang({"a": spinning()}, None, 1e9, 0).restart


class Sticky(raykeep.KeptActor):
    def work(self, how=None, once=None):
        rank = int(os.environ.get("RANK", 1))
        if how is not None and rank == 1 and not once.exists():
            once.touch()
            self.enough = once.with_name("enough")
            getattr(self, how)()
        if "RANK" in os.environ:
            import torch.distributed

            torch.distributed.barrier()
        return os.getpid()

    def deadlock(self):
        threading.Event().wait()

    def stop(self):
        signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)

    def hold_the_gil(self):
        ctypes.PyDLL(None).sleep(1000)

    def crawl(self):
        while not self.enough.exists():
            time.sleep(0.2)

    def crawl_in_a_thread(self):
        thread = threading.Thread(target=self.crawl)
        thread.start()
        thread.join()

    def wait_for_ray(self):
        ray.get(ray.remote(num_cpus=0)(wait_for).remote(self.enough.exists, "the test"))

    def doze(self):
        with open(self.enough.with_name("bell")) as bell:  # a pipe, so nothing here ever wakes
            bell.read()


def test_hangs_are_ended_with_their_stacks_and_slow_work_is_left_alone(
    cluster, run_dir, tmp_path, timeouts
):
    timeouts(stopped=3, overdue=3, still=4)
    os.mkfifo(tmp_path / "bell")
    bell = os.open(tmp_path / "bell", os.O_RDWR)
    with raykeep.start(run_dir):
        names = "deadlock", "stop", "crawl", "crawl_in_a_thread", "wait_for_ray", "idle"
        actors = {name: Sticky.options(name=name).remote() for name in names}
        actors["hold_the_gil"] = Sticky.options(name="hold_the_gil", call_timeout=3).remote()
        group = Sticky.options(name="group").group(2)
        pids = {name: ray.get(actor.work.remote()) for name, actor in actors.items()}
        ray.get([*group.work.remote(), *group.work.remote()])
        first_call = Sticky.options(name="first").remote().work.remote("doze", tmp_path / "doze")
        refs = {n: a.work.remote(n, tmp_path / n) for n, a in actors.items() if n != "idle"}
        ray.get([refs["deadlock"], *group.work.remote("deadlock", tmp_path / "group")])
        time.sleep(3)  # the slow calls have now lasted longer than the hung ones did
        (tmp_path / "enough").touch()
        os.close(bell)
        ray.get(first_call)
        restarted = {name for name, ref in refs.items() if ray.get(ref) != pids[name]}
    assert restarted == {"deadlock", "stop", "hold_the_gil"}
    found = {each["actor"]: each for each in status(run_dir)["incidents"]}
    assert sorted(incidents(run_dir, "actor")) == sorted([*restarted, "group/1"])
    assert set(incidents(run_dir, "cause", "doing", "outcome")) == {
        ("hang", "in work", "recovered")
    }
    for name in restarted:
        assert re.search(rf"\b{name}\b", found[name]["stacks"].split("\nThread")[0])
    assert "its peer waits in collective" in found["group/1"]["evidence"][-1]
    slow = {each["actor"]: each["stacks"] for each in status(run_dir)["warnings"]}
    assert "crawl" in slow["crawl"]
    assert not {"first", "idle"} & slow.keys()
