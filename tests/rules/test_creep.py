import math
import random
import re

import pytest

from raykeep.rules.creep import MIB, Action, action_for, growth_of
from tests.support.runs import BARE_RAY, incidents, metrics, run_python, status

SHAPES = {
    "noise": lambda step: random.Random(step).uniform(0, 200),
    "a warm-up that slows": lambda step: 3000 * (1 - math.exp(-step / 3)),
    "a cache that fills": lambda step: 20 * min(step, 40),
    "a sawtooth": lambda step: 30 * (step % 25),
    "jumps": lambda step: 900 * (step > 10) + 900 * (step > 200),
    "a leak that ends with the run": lambda step: 2 * step,
}


def actions(mib_at, steps=500, limit=8000):
    series = [int((1000 + mib_at(step)) * MIB) for step in range(steps)]
    for step in range(1, steps):
        if growth := growth_of(series[: step + 1]):
            room = limit * MIB - series[step]
            if (action := action_for(growth, room, growth.rate, steps - step)) is not Action.WATCH:
                yield step, action, step + room / growth.rate


@pytest.mark.parametrize("shape", SHAPES)
def test_what_is_no_threat_raises_no_alarm(shape):
    assert list(actions(SHAPES[shape])) == []


@pytest.mark.parametrize("shape", ["noise", "a warm-up that slows", "a sawtooth"])
def test_a_leak_under_any_of_them_is_forecast_and_met_in_time(shape):
    def mib_at(step):
        return SHAPES[shape](step) + 50 * max(step - 100, 0)

    full = next(step for step in range(500) if 1000 + mib_at(step) > 8000)
    found = list(actions(mib_at))
    warned = next(step for step, action, _ in found if action is Action.WARN)
    step, _, forecast = next(each for each in found if each[1] is Action.RESTART)
    assert 100 < warned < step < full - 4
    assert forecast == pytest.approx(full, abs=20)


LEAKY = """
import ctypes, pathlib, sys, time
import psutil, ray, raykeep, raykeep.driver.cluster.connection
from tests.support.actors import Tally
from tests.support.faults import Faults, wait_for
from tests.support.node_memory import limit_rays_memory
from tests.support.runs import status

MIB = 1 << 20
folder = pathlib.Path(sys.argv[1])
faults = Faults(folder / "faults")
limit_rays_memory(2400 * MIB)  # room for Ray's own processes and little more

class Leaky(Tally):
    transient = ("leaked", "ballast")

    def __init__(self, faults, ballast=0):
        super().__init__(faults)
        self.ballast = b"x" * (ballast * MIB)

    def work(self, step, mib):
        self.leaked = [*getattr(self, "leaked", ()), b"x" * (mib * MIB)]
        time.sleep(0.03 * bool(mib))
        return self.add(step)

    def litter(self):
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        # Blocks that are used and freed, between others that keep the heap from shrinking.
        if not hasattr(self, "leaked"):
            self.leaked = [libc.malloc(100_000) for _ in range(40_000)][::2]
        for _ in range(500):
            libc.free(ctypes.c_void_p(ctypes.memset(self.leaked.pop(), 1, 100_000)))

def play(name, steps, call):
    with raykeep.start(folder / name) as run:
        actor = Leaky.options(name="leaky").remote(faults)
        for step in run.steps(steps, progress=False):
            run.log(result=ray.get(call(actor, step)))

@ray.remote(num_cpus=0)
class Plain:
    leaked = []
    def work(self):
        self.leaked.append(b"x" * (50 * MIB))
        time.sleep(0.03)

with raykeep.driver.cluster.connection.connected():
    play("steady", 500, lambda actor, step: actor.work.remote(step, 0))
    play("leaky", 70, lambda actor, step: actor.work.remote(step, 50))
    play("litter", 40, lambda actor, step: actor.litter.remote())

    # Another process fills the node. Ray then kills every new worker, until there is room.
    with raykeep.start(folder / "bystander"):
        actor = Leaky.options(name="bystander").remote(faults, ballast=600)
        pid, hoard = ray.get(actor.pid.remote()), []
        time.sleep(1.5)  # for the probe to see it
        while psutil.pid_exists(pid):
            assert len(hoard) < 70
            hoard.append(b"x" * (50 * MIB))
            time.sleep(0.1)
        later = actor.add.remote(0)
        more = b"x" * (900 * MIB)
        time.sleep(5)
        more = b"x" * (250 * MIB)
        wait_for(lambda: status(folder / "bystander")["warnings"], "the wait for memory")
        assert ray.wait([later], timeout=1)[0] == []
        hoard.clear()
        assert ray.get(later)[0] == 1
    del more

    # Last, since what it frees may count as used for a while, right up to the threshold.
    plain = Plain.remote()
    try:
        for _ in range(70):
            ray.get(plain.work.remote())
    except ray.exceptions.OutOfMemoryError:
        print("the plain actor was killed")
"""


@pytest.mark.alone
def test_a_leak_that_kills_a_plain_actor_costs_a_kept_one_only_restarts(tmp_path):
    job = run_python(tmp_path, "-c", LEAKY, tmp_path, env=BARE_RAY)
    assert "the plain actor was killed" in job.stdout
    assert metrics(tmp_path / "leaky") == metrics(tmp_path / "steady")[:70]
    assert (incidents(tmp_path / "leaky", "cause"), status(tmp_path / "steady")["warnings"]) == (
        [],
        [],
    )
    warning, *restarts = status(tmp_path / "leaky")["warnings"]
    assert warning["step"] < restarts[0]["step"] < warning["limit_step"] < 70
    assert {each["kind"] for each in restarts} == {"restarted"}
    # It is measured: the buffers of a save in the background add a few MiB to some steps.
    rate = re.match(r"leaky has grown ([\d.]+) MiB a step", warning["text"])[1]
    assert float(rate) == pytest.approx(50, abs=3)
    assert f"warning: {warning['text']}" in job.stderr

    assert [each["kind"] for each in status(tmp_path / "litter")["warnings"]] == ["trimmed"]

    (evidence,) = [
        e for a, e in incidents(tmp_path / "bystander", "actor", "evidence") if a == "bystander"
    ]
    assert "which is no kept actor, held" in evidence[-1]
    assert "waiting_for_memory" in [w["kind"] for w in status(tmp_path / "bystander")["warnings"]]
