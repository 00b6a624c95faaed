import os
import signal
import threading

import pytest
import ray

import raykeep
from raykeep.rules import restart_policy
from tests.support.actors import Tally
from tests.support.faults import wait_for
from tests.support.runs import (
    BARE_RAY,
    actor_status,
    incidents,
    kill_actor,
    run_python,
    status,
)

pytestmark = pytest.mark.slow


@ray.remote(num_cpus=0)
def passing_on(value):
    return value


def test_a_call_that_kills_three_times_is_given_up_even_by_a_new_watchdog(cluster, run_dir, faults):
    faults.arm("in-add-1", times=5, sig=signal.SIGTERM)

    def job(first):
        with raykeep.start(run_dir) as run:
            tally = Tally.options(name="tally").remote(faults)
            for step in run.steps(3):
                refs = [tally.add.remote(step), tally.digest.remote()]
                if first and step == 1:
                    wait_for(lambda: incidents(run_dir, "actor"), "the first death")
                    kill_actor(run_dir, "watchdog")
                    for ref in (*refs, passing_on.remote(refs[0])):
                        with pytest.raises(raykeep.ActorLost) as caught:
                            ray.get(ref)
                        assert (caught.value.actor, caught.value.cause) == ("tally", "terminated")
            return ray.get(tally.digest.remote())[0]

    with pytest.raises(raykeep.ActorLost, match=r"(?s)tally died at step 1 in add.*3 times"):
        job(first=True)
    assert len(faults.armed()) == 2
    assert (status(run_dir)["state"], status(run_dir)["step"]) == ("failed", 1)
    assert job(first=False) == 3


def test_an_actor_that_keeps_dying_without_progress_is_given_up(cluster, run_dir, faults, timeouts):
    timeouts(back_off=1 / 16)
    with raykeep.start(run_dir):
        tally = Tally.options(name="tally").remote(faults)
        ray.get(tally.add.remote(0))
        faults.arm("in-init", times=20)
        kill_actor(run_dir, "tally")
        with pytest.raises(raykeep.ActorLost, match="8 times in a row"):
            ray.get(tally.add.remote(1))
    times = incidents(run_dir, "time")
    assert len(times) == restart_policy.DEATHS_WITHOUT_PROGRESS
    assert times[-1] - times[-2] >= 2  # the back-off, doubled five times


class Broken(raykeep.KeptActor):
    def __init__(self, how=None):
        if how == "raise":
            raise ValueError("no such model")
        if how == "unsaveable":
            self.lock = threading.Lock()

    def grow(self):
        self.batches = (n for n in range(3))


@pytest.mark.parametrize(
    ("how", "words"),
    [("raise", "ValueError: no such model"), ("unsaveable", "Broken.lock cannot be saved")],
)
def test_a_failing_init_stops_the_run_before_its_first_step(cluster, run_dir, how, words):
    with raykeep.start(run_dir) as run:
        Broken.remote(how)
        with pytest.raises(raykeep.ActorLost, match=words) as caught:
            run.steps(1)
    assert caught.value.cause == "exception"
    assert incidents(run_dir, "outcome") == ["lost"]


def test_an_unsaveable_attribute_is_named_by_the_call_that_made_it(cluster, run_dir):
    with raykeep.start(run_dir), pytest.raises(raykeep.RaykeepError, match=r"Broken\.batches"):
        ray.get(Broken.remote().grow.remote())


def test_an_actor_that_ray_ends_for_good_ends_the_run_as_lost(cluster, run_dir, faults):
    def job():
        with raykeep.start(run_dir):
            tally = Tally.remote(faults)
            ray.get(tally.add.remote(0))
            address = tally._raykeep_address
            ray.kill(ray.get_actor(address.name, address.namespace))
            wait_for(lambda: incidents(run_dir, "actor"), "the death")
            ray.get(tally.add.remote(1))

    with pytest.raises(raykeep.ActorLost, match="Ray will not restart it"):
        job()


def test_killing_the_watchdog_with_an_actor_loses_nothing(cluster, run_dir, faults):
    with raykeep.start(run_dir):
        tally = Tally.options(name="tally").remote(faults)
        ray.get(tally.add.remote(0))
        kill_actor(run_dir, "tally")
        pid = ray.get(tally.pid.remote())
        os.kill(actor_status(run_dir, "watchdog")["pid"], signal.SIGKILL)
        os.kill(pid, signal.SIGKILL)
        assert ray.get(tally.add.remote(1))[0] == 2
    assert sorted(incidents(run_dir, "actor")) == ["tally", "tally", "watchdog"]
    assert set(incidents(run_dir, "outcome")) == {"recovered"}


GREEDY = """
import pathlib, sys, time
import ray, raykeep, raykeep.driver.cluster.connection
from tests.support.actors import Tally
from tests.support.faults import Faults
from tests.support.node_memory import limit_rays_memory

GIB = 1 << 30
folder = pathlib.Path(sys.argv[1])
limit_rays_memory(2.5 * GIB)  # room for Ray's own processes and little more

class Greedy(Tally):
    def hoard(self, once):
        self.add("before")
        if not once.exists():
            once.touch()
            hoard = []
            while len(hoard) < 60:
                hoard.append(b"x" * (GIB // 16))
                time.sleep(0.05)
            time.sleep(30)
        return self.add("after")

def play(name):
    with raykeep.start(folder / name):
        actor = Greedy.options(name="greedy").remote(Faults(folder / "faults"))
        calls = [actor.add.remote(0), actor.hoard.remote(folder / "once"), actor.add.remote(1)]
        return ray.get(calls)

with raykeep.driver.cluster.connection.connected():
    assert play("run") == play("calm")
"""


@pytest.mark.alone
def test_a_kill_by_rays_memory_monitor_is_told_apart_and_changes_nothing(run_dir, tmp_path):
    job = run_python(tmp_path, "-c", GREEDY, tmp_path, env=BARE_RAY)
    found = incidents(run_dir, "actor", "doing", "cause", "ray_exit_type")
    assert ("greedy", "in hoard", "ray_oom", "NODE_OUT_OF_MEMORY") in found
    assert "killed by Ray's memory monitor" in job.stderr
    assert "the node used" in job.stderr
    assert "(raylet)" not in job.stdout + job.stderr
