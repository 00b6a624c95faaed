"""Hangs that no setting names: ranks that spin, a deadlocked driver or watchdog, a silent probe."""

import ctypes
import json
import os
import re
import signal
import sys
import threading
import time

import pytest
import ray

import raykeep
from raykeep.store.folder import RunFolder
from raykeep.store.nodes import read_reports
from tests.support.faults import wait_for
from tests.support.nodes import Nodes
from tests.support.runs import BARE_RAY, Job, actor_status, incidents, metrics, run_python, status
from tests.support.timeouts import VARIABLE


class Spinner(raykeep.KeptActor):
    """It waits as NCCL does, with a core at work."""

    def __init__(self):
        self.total = 0

    def reduce(self, value, how=None, once=None):
        import torch

        if how is not None and os.environ["RANK"] == "1" and not once.exists():
            once.touch()
            getattr(self, how)(once.with_name("enough"))
        tensor = torch.tensor([value])
        work = torch.distributed.all_reduce(tensor, async_op=True)
        while not work.is_completed():
            pass
        work.wait()
        self.total += tensor.item()
        return self.total

    def spin(self, enough):
        while True:
            pass

    def compute(self, enough):
        source = "\n".join(["sum(range(300_000))"] * 30)
        while not enough.exists():
            exec(compile(source, "<work>", "exec"))


def test_a_collective_that_spins_for_ever_is_restarted(cluster, run_dir, tmp_path, timeouts):
    timeouts(overdue=2, spinning=3)
    with raykeep.start(run_dir):
        group = Spinner.options(name="group").group(2)
        ray.get([*group.reduce.remote(1), *group.reduce.remote(2)])
        assert ray.get(group.reduce.remote(3, "spin", tmp_path / "once")) == [12, 12]
    (incident,) = status(run_dir)["incidents"]
    assert (incident["actor"], incident["cause"], incident["check"]) == (
        "group/1",
        "hang",
        "identical",
    )
    assert "no rank has begun a collective" in incident["evidence"][1]
    assert "spin" in incident["stacks"].split("\nThread")[0]


@pytest.mark.clusters
def test_a_rank_that_works_while_its_peer_spins_is_left_alone(cluster, run_dir, tmp_path, timeouts):
    timeouts(overdue=2, spinning=12)
    with raykeep.start(run_dir):
        group = Spinner.options(name="group").group(2)
        ray.get([*group.reduce.remote(1), *group.reduce.remote(2)])
        refs = group.reduce.remote(3, "compute", tmp_path / "once")
        time.sleep(30)
        (tmp_path / "enough").touch()
        assert ray.get(refs) == [12, 12]
    assert incidents(run_dir, "cause") == []


def deadlock_the_watchdog(watchdog, how):
    if how == "poll":
        threading.Thread(target=lambda: (watchdog._lock.acquire(), time.sleep(1000))).start()
    else:
        stuck = ctypes.PyDLL(None).sleep if how == "gil" else time.sleep
        watchdog._loop.call_soon_threadsafe(watchdog._loop.call_later, 0.5, stuck, 1000)


@pytest.mark.clusters
@pytest.mark.parametrize("how", ["poll", "loop", "gil"])
def test_a_deadlocked_watchdog_is_replaced_and_recovers_an_actor(cluster, run_dir, timeouts, how):
    timeouts(stalled=8)
    with raykeep.start(run_dir):
        actor = Spinner.options(name="actor").remote()
        wait_for(lambda: actor_status(run_dir, "actor").get("state") == "ready", "the actor")
        watchdog = ray.get_actor("watchdog", raykeep.context.current_launch().namespace)
        ray.get(watchdog.__ray_call__.remote(deadlock_the_watchdog, how))
        time.sleep(1)
        os.kill(actor_status(run_dir, "actor")["pid"], signal.SIGKILL)
        wait_for(lambda: incidents(run_dir, "outcome") == ["recovered"] * 2, "both recoveries")
        del actor
    found = {each["actor"]: each for each in status(run_dir)["incidents"]}
    assert (found["watchdog"]["cause"], found["actor"]["cause"]) == ("hang", "killed")
    assert "has not finished a poll" in found["watchdog"]["evidence"][0]
    assert "Thread" in found["watchdog"]["stacks"]


@pytest.mark.clusters
def test_a_watchdog_that_deadlocks_before_its_first_poll_is_replaced(cluster, run_dir, timeouts):
    timeouts(stalled=8)
    with raykeep.start(run_dir):
        watchdog = ray.get_actor("watchdog", raykeep.context.current_launch().namespace)
        # Unlike a function of this module, a lambda needs no import, which would take longer.
        ray.get(watchdog.__ray_call__.remote(lambda own: own._lock.acquire()))
        wait_for(lambda: incidents(run_dir, "outcome") == ["recovered"], "its recovery", timeout=45)
    assert incidents(run_dir, "actor", "cause") == [("watchdog", "hang")]


DRIVER = """
import concurrent.futures, ctypes, pathlib, subprocess, sys, threading, time
import ray, raykeep
from raykeep.rules.stalls import Pace
from tests.support.actors import Tally
from tests.support.faults import Faults

folder, plan = pathlib.Path(sys.argv[1]), sys.argv[2:]
Pace.add_reading = lambda *_: None  # or the first long wait would excuse the others

class Slow(Tally):
    @raykeep.readonly
    def linger(self):
        compute()

def deadlock():
    lock = threading.Lock()
    with lock, lock:
        pass

def hold_the_gil():
    ctypes.PyDLL(None).sleep(1000)

@ray.remote(num_cpus=0)
class Plain:
    def never_returns(self):
        time.sleep(1000)

def poll_a_plain_actor():
    ref = (plain := Plain.remote()).never_returns.remote()
    while not ray.wait([ref], timeout=0)[0]:
        ray.get(tally.digest.remote())
        time.sleep(0.2)

def compute():
    end = time.monotonic() + 9
    while time.monotonic() < end:
        sum(range(1000))

def wait_with_a_timeout():
    threading.Event().wait(9)

def wait_for_a_thread():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(compute).result()

def wait_for_a_child():
    subprocess.run(["timeout", "9", "sha256sum", "/dev/zero"])

def wait_for_an_actor():
    tally.linger.remote().future().result()

with raykeep.start(folder / "run") as run:
    tally = Slow.options(name="tally").remote(Faults(folder / "faults"))
    ray.get(tally.digest.remote())
    for step in run.steps(5):
        run.log(chain=ray.get(tally.add.remote(step))[1])
        if step == 3 and plan and not (folder / "once").exists():
            (folder / "once").touch()
            for name in plan:
                globals()[name]()
"""
BRIEF = BARE_RAY | {VARIABLE: json.dumps({"stuck": 3, "stalled": 5})}


@pytest.mark.clusters
@pytest.mark.timeout(600)
def test_a_driver_that_waits_for_work_is_left_alone_and_a_stuck_one_restarted(tmp_path):
    def play(name, *plan):
        (folder := tmp_path / name).mkdir()
        guard = "-m", "raykeep", "guard", "--restarts=1", "--dir", folder / "guard", sys.executable
        run_python(folder, *guard, "-c", DRIVER, folder, *plan, env=BRIEF)
        return folder / "run"

    patient = play(
        "waits", "wait_with_a_timeout", "wait_for_a_thread", "wait_for_a_child", "wait_for_an_actor"
    )
    assert incidents(patient, "cause") == []
    for how in ("poll_a_plain_actor", "hold_the_gil"):
        run = play(how, how)
        assert metrics(run) == metrics(patient)
        (incident,) = status(run)["incidents"]
        assert [incident[key] for key in ("actor", "cause", "step", "outcome")] == [
            *("driver", "hang", 3, "recovered")
        ]
        stacks = [each["stacks"] for each in (incident, *status(run)["warnings"])]
        assert re.search(rf"\b{how}\b", "".join(stacks))
        if how == "poll_a_plain_actor":
            place = r"Plain\.never_returns is in (Plain\.)?never_returns \("  # 3.10 names no class
            assert re.search(place, "".join(incident["evidence"]))


@pytest.mark.clusters
def test_a_bare_script_that_deadlocks_stops_and_says_so(tmp_path):
    job = run_python(tmp_path, "-c", DRIVER, tmp_path, "deadlock", env=BRIEF, code=1)
    assert re.search("RaykeepError: the job has hung: .* the driver is in deadlock ", job.stderr)
    assert [status(tmp_path / "run")[key] for key in ("cause", "step")] == ["hang", 3]


ON_TWO_NODES = """
import os, pathlib, sys, threading
import ray, raykeep
from tests.support.faults import wait_for

folder = pathlib.Path(sys.argv[1])

class Sticky(raykeep.KeptActor):
    @raykeep.readonly
    def work(self, once=None):
        if once and os.environ.get("RANK", "1") == "1" and not once.exists():
            once.touch()
            threading.Event().wait()
        if "RANK" in os.environ:
            import torch
            torch.distributed.barrier()

with raykeep.start(folder / "run"):
    places = raykeep.per_rank([{"near": 1}, {"far": 1}])
    group = Sticky.options(name="group", resources=places, call_timeout=5).group(2)
    lone = Sticky.options(name="lone", resources={"far": 1}, call_timeout=5).remote()
    ray.get([*group.work.remote(), lone.work.remote()])
    print("ready")
    wait_for((folder / "go").exists, "the test")
    ray.get([*group.work.remote(folder / "group"), lone.work.remote(folder / "lone")])
"""


@pytest.mark.clusters
@pytest.mark.timeout(600)
def test_call_timeout_holds_while_a_nodes_probe_is_silent(tmp_path, run_dir):
    with Nodes() as nodes:
        nodes.add(near=1), nodes.add(far=2)
        env = nodes.env | {VARIABLE: json.dumps({"silent": 4, "still": 2})}
        with Job(tmp_path, "-c", ON_TWO_NODES, tmp_path, env=env) as job:
            job.until(lambda: "ready" in job.stdout, "the first calls")
            (probe,) = [r.pid for r in read_reports(RunFolder(run_dir), 1) if "lone" in r.actors]
            os.kill(probe, signal.SIGSTOP)
            nodes.callback(os.kill, probe, signal.SIGKILL)
            (tmp_path / "go").touch()
            job.finish()
    found = sorted(status(run_dir)["incidents"], key=lambda each: each["actor"])
    assert [(each["actor"][:5], each["cause"], each["outcome"]) for each in found] == [
        ("group", "hang", "recovered"),
        ("lone", "hang", "recovered"),
    ]
    assert "group/1, whose node's probe is silent" in found[0]["evidence"][-1]
    assert [w["kind"] for w in status(run_dir)["warnings"]].count("silent_probe") == 1
