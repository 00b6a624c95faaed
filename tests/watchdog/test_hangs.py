"""Real calls that hang are ended, and slow ones are not."""

import ctypes
import os
import re
import signal
import threading
import time

import ray

import raykeep
from raykeep.rules.stillness import time_allowed
from raykeep.store.folder import RunFolder
from raykeep.store.nodes import read_reports
from tests.support.faults import wait_for
from tests.support.runs import incidents, status

STILL = 4


class Sticky(raykeep.KeptActor):
    def work(self, how=None, once=None):
        rank = int(os.environ.get("RANK", 1))
        if how is not None and rank == 1 and not once.exists():
            once.write_text(str(os.getpid()))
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


def test_hangs_are_ended_with_their_stacks(cluster, run_dir, tmp_path, timeouts):
    timeouts(stopped=3, overdue=3, still=STILL)
    with raykeep.start(run_dir):
        actors = {name: Sticky.options(name=name).remote() for name in ("deadlock", "stop")}
        group = Sticky.options(name="group").group(2)
        ray.get([actor.work.remote() for actor in actors.values()])
        ray.get([*group.work.remote(), *group.work.remote()])
        # It hangs in its first call, which nothing but its call_timeout ends.
        actors["hold_the_gil"] = Sticky.options(name="hold_the_gil", call_timeout=8).remote()
        refs = {name: actor.work.remote(name, tmp_path / name) for name, actor in actors.items()}
        ray.get(group.work.remote("deadlock", tmp_path / "group"))
        for name, ref in refs.items():
            assert ray.get(ref) != int((tmp_path / name).read_text())
    found = {each["actor"]: each for each in status(run_dir)["incidents"]}
    assert sorted(incidents(run_dir, "actor")) == sorted([*actors, "group/1"])
    assert set(incidents(run_dir, "cause", "doing", "outcome")) == {
        ("hang", "in work", "recovered")
    }
    for name in actors:
        assert re.search(rf"\b{name}\b", found[name]["stacks"].split("\nThread")[0])
    assert "its peer waits in collective" in found["group/1"]["evidence"][-1]


def have_outlasted_a_hang(run_dir, names):
    """Say whether a hang would have been ended by now. That depends on each one's earlier calls."""
    seen = {n: s for r in read_reports(RunFolder(run_dir), 1) for n, s in r.actors.items()}
    return all(
        name in seen and seen[name].seconds > time_allowed(STILL, seen[name].usual_seconds or 0) + 5
        for name in names
    )


def test_slow_work_is_left_alone(cluster, run_dir, tmp_path, timeouts):
    def warned():
        return {each["actor"]: each["stacks"] for each in status(run_dir)["warnings"]}

    timeouts(stopped=3, overdue=3, still=STILL)
    os.mkfifo(tmp_path / "bell")
    bell = os.open(tmp_path / "bell", os.O_RDWR)
    with raykeep.start(run_dir):
        names = "crawl", "crawl_in_a_thread", "wait_for_ray", "idle"
        actors = {name: Sticky.options(name=name).remote() for name in names}
        pids = {name: ray.get(actor.work.remote()) for name, actor in actors.items()}
        first_call = Sticky.options(name="first").remote().work.remote("doze", tmp_path / "doze")
        refs = {n: a.work.remote(n, tmp_path / n) for n, a in actors.items() if n != "idle"}
        wait_for(lambda: have_outlasted_a_hang(run_dir, [*refs, "first"]), "the slow calls")
        wait_for(lambda: "crawl" in warned(), "the warning")
        (tmp_path / "enough").touch()
        os.close(bell)
        ray.get(first_call)
        assert [name for name, ref in refs.items() if ray.get(ref) != pids[name]] == []
    assert incidents(run_dir, "actor") == []
    assert "crawl" in warned()["crawl"]
    assert not {"first", "idle"} & warned().keys()
