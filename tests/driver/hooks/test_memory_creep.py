import re

import pytest

from tests.support.runs import BARE_RAY, incidents, metrics, run_python, status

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
