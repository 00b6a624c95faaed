"""The fast tier of real jobs on Ray: how long it lasts, and that it kills none."""

import json
import os
import signal
import sys
from contextlib import nullcontext

import pytest
import ray

import raykeep
from raykeep.fast_tier import client
from raykeep.store.folder import RunFolder
from raykeep.util import memory
from tests.support.growing import Growing
from tests.support.runs import BARE_RAY, Job, incidents, metrics, run_python, status, survivors
from tests.support.tiers import GIB, holder_of, wait_until_gone


@pytest.mark.parametrize("error", [None, ZeroDivisionError])
def test_it_ends_with_the_block(cluster, run_dir, error):
    with pytest.raises(error) if error else nullcontext(), raykeep.start(run_dir) as run:
        actor = Growing.remote(2)
        for _ in run.steps(1):
            ray.get(actor.train.remote(0.3))
            holder = holder_of(RunFolder(run_dir))
            if error:
                raise error
    assert not client.is_holder(holder.pid)
    wait_until_gone(holder)


SCRIPT = """
import os, pathlib, sys, ray, raykeep
from raykeep.actor.saving.save_scheduler import SaveScheduler
from tests.support.faults import Faults
from tests.support.growing import Growing

folder = pathlib.Path(sys.argv[1])

class Counted(Growing):
    def counted(self, step):
        SaveScheduler._is_due = lambda *_, **__: False  # so that no checkpoint has this work
        os.mkdir(folder / f"trained-{step}-{os.getpid()}")
        return self.train(0.3)

with raykeep.start(folder / "run", local_dir=folder / "local") as run:
    actor = Counted.remote(2)
    for step in run.steps(10_000):
        if step == 2:
            Faults(folder / "faults").trip("driver")
        run.log(weight=ray.get(actor.counted.remote(step)))
"""


@pytest.mark.long
@pytest.mark.parametrize("end", ["SIGKILL to everything", "a stop"])
def test_a_restarted_driver_repeats_no_dear_call_and_nothing_is_left_after(
    run_dir, tmp_path, faults, end
):
    faults.arm("driver")
    (tmp_path / "local").mkdir()
    guard = "-m", "raykeep", "guard", "--dir", tmp_path / "guard", "--restarts", 1, "--"
    with Job(tmp_path, *guard, sys.executable, "-c", SCRIPT, tmp_path, env=BARE_RAY) as job:
        job.until(lambda: client.holder_pid(RunFolder(run_dir)), "the first copy")
        holder = holder_of(RunFolder(run_dir))
        job.until(lambda: status(run_dir)["step"] > 2, "the restart")
        assert len(RunFolder(run_dir).actor("Counted").history.checkpoints()) == 1
        assert client.holder_pid(RunFolder(run_dir)) == holder.pid
        job.until(lambda: [n for n in status(run_dir)["nodes"] if n["fast_tier"]], "its report")
        everyone = job.everyone()
        assert holder in everyone
        if end == "a stop":
            job.signal_everything(signal.SIGTERM)
            job.process.wait()
        else:
            job.kill_everything()
        assert survivors(everyone) == []
    assert [len(list(tmp_path.glob(f"trained-{step}-*"))) for step in range(3)] == [1, 1, 1]
    assert (incidents(run_dir, "cause")[0], status(run_dir)["check"]) == ("killed", "identical")
    assert [row["weight"] for row in metrics(run_dir)[:3]] == [2, 3, 4]
    assert os.listdir(tmp_path / "local") == []


UNDER_RAYS_MONITOR = """
import json, pathlib, sys, ray, raykeep, raykeep.driver.cluster.connection
from raykeep import timeouts
from raykeep.util import memory
from raykeep._ray import runtime
from raykeep.store.folder import RunFolder
from tests.support.growing import Growing, tier_of
from tests.support.node_memory import limit_rays_memory

GIB = 1 << 30
folder, seen = pathlib.Path(sys.argv[1]), {}
# Ray and the job take about 1.5 GiB and the tier as much, which must leave a third of the whole.
limit_rays_memory(memory.of_node(None).used // 2 + 5.5 * GIB)

def play(name):
    with raykeep.start(folder / name, local_dir=folder) as run:
        actor = Growing.remote(512)
        for step in run.steps(4, progress=False):
            if step == 2:
                before = tier_of(RunFolder(run.path))
                left = ray.get(actor.grow.remote(500, runtime.memory_monitor()))
            last = ray.get(actor.train.remote(3))
        seen[name] = before, left, tier_of(RunFolder(run.path)), last

with raykeep.driver.cluster.connection.connected():
    play("run")
    timeouts.current = timeouts.Timeouts(dear=1e9)
    play("without")
print(json.dumps(seen))
"""


@pytest.mark.long
@pytest.mark.alone
def test_a_job_that_grows_to_near_rays_threshold_survives_as_it_does_without(run_dir, tmp_path):
    node = memory.of_node(None)
    if node.room < node.used // 2 + 8 * GIB:
        pytest.skip("needs more free memory")
    job = run_python(tmp_path, "-c", UNDER_RAYS_MONITOR, tmp_path, env=BARE_RAY)
    seen = json.loads(job.stdout.splitlines()[-1])
    assert incidents(tmp_path / "without", "cause") == incidents(run_dir, "cause") == []
    before, left, (in_memory, on_disk, reason), last = seen["run"]
    assert left < 1024 <= before[0]  # so it would not have fitted
    assert (in_memory, on_disk >= 512, "gave memory up" in reason) == (0, True, True)
    assert (seen["without"][2], seen["without"][3]) == (None, last)
