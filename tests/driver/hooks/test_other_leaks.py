"""Leaks on a GPU, in a server and in the driver are forecast as a kept actor's are."""

import re
import sys
import time

import psutil
import pytest
import ray

import raykeep
from raykeep.util import gpu_memory
from tests.support.failing import MIB, LeaksOnAGpu, LeakyServer, PretendGpu, arm
from tests.support.faults import wait_for
from tests.support.runs import BARE_RAY, incidents, metrics, run_python, status


def warnings(run_dir, *fields):
    return [tuple(each[field] for field in fields) for each in status(run_dir)["warnings"]]


@pytest.mark.parametrize(
    ("sizes", "headroom"),
    [
        ({"held": 500}, 3500),
        ({"held": 500, "cached": 3400}, 3500),
        ({"held": 500, "others": 1000, "peak": 2000}, 1000),
        ({"held": 500, "others": 2800, "peak": 3000}, 700),  # beside a vLLM that has woken
        ({"held": 500, "others": 2000, "peak": 3900}, 100),
    ],
)
def test_a_gpus_headroom_counts_the_cache_as_free_and_the_peak_as_used(
    monkeypatch, sizes, headroom
):
    vars(gpu := PretendGpu()).update(sizes)
    monkeypatch.setattr(gpu_memory, "imported", gpu.as_torch)
    assert gpu_memory.usages() == (("GPU-1", 500 * MIB, headroom * MIB),)
    gpu.has_a_context = False
    assert gpu_memory.usages() == ()


MEASURES = """
import torch
from raykeep.util import gpu_memory
assert (gpu_memory.usages(), torch.cuda.is_initialized()) == ((), False)
held = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
cycle = [held.clone()]
cycle.append(cycle)
del cycle
(before,) = gpu_memory.usages()
assert (before.size, gpu_memory.trim()) == (512 << 20, 256 << 20)
(after,) = gpu_memory.usages()
assert (after.size, torch.cuda.memory_reserved()) == (256 << 20, 512 << 20)
assert 0 < after.headroom <= torch.cuda.mem_get_info()[1] - (512 << 20)
"""


@pytest.mark.gpu
def test_a_real_gpu_is_measured_without_a_context_of_raykeeps(tmp_path):
    run_python(tmp_path, "-c", f"import gc; gc.disable(){MEASURES}")


@pytest.mark.long
def test_a_leak_on_a_gpu_costs_restarts_and_a_growing_cache_nothing(cluster, run_dir, faults):
    with raykeep.start(run_dir) as run:
        leaky, caching = (LeaksOnAGpu.options(name=n).remote(faults) for n in ("leaky", "caching"))
        for step in run.steps(50, progress=False):
            both = leaky.train.remote(step, leaked=100), caching.train.remote(step, cached=65)
            assert len(set(ray.get(list(both)))) == 1
    assert (warnings(run_dir, "actor", "kind"), incidents(run_dir, "cause")) == (
        [("leaky", "creep"), ("leaky", "restarted")],
        [],
    )
    (text, limit_step), _ = warnings(run_dir, "text", "limit_step")
    assert (text.startswith("leaky has grown 100 MiB of GPU memory a step"), limit_step) == (
        True,
        35,
    )


@pytest.mark.long
@pytest.mark.parametrize("in_a_child", [False, True])
def test_a_leaking_server_is_restarted_under_its_requests(cluster, run_dir, tmp_path, in_a_child):
    pids = []
    with raykeep.start(run_dir) as run:
        run.transient("*")
        server = LeakyServer.options(name="server", recovery="restart").remote(in_a_child)
        in_flight = server.wait_for.remote(tmp_path / "go")
        for _ in run.steps(26, progress=False):
            pids.append(ray.get(server.leak.remote()))
            time.sleep(0.2 * in_a_child)  # the probe looks for new children once a second
        (tmp_path / "go").touch()
        assert ray.get(in_flight) == status(run_dir)["actors"][0]["pid"]
        wait_for(lambda: not psutil.pid_exists(pids[0]), "the leaking process to end", timeout=10)
    assert max(map(pids.count, pids)) * 24 < 600
    kinds = [kind for actor, kind in warnings(run_dir, "actor", "kind") if actor == "server"]
    assert (kinds[:2], set(kinds[2:]) - {"restarted"}) == (["creep", "restarted"], set())
    assert incidents(run_dir, "cause") == []


# Its node has 700 MiB for the driver to grow into.
LEAKY_DRIVER = """
import os, pathlib, sys, types
import ray, raykeep
from raykeep.driver.hooks import memory_creep
from raykeep.util import memory
from tests.support.failing import MIB, Fragile
from tests.support.faults import Faults

folder, leaked = pathlib.Path(sys.argv[1]), []
with raykeep.start(folder / "run") as run:
    run.transient("leaked")
    actor = Fragile.remote(Faults(folder / "faults"))
    limit = memory.anonymous(os.getpid()) + 700 * MIB
    memory_creep.node_memory = lambda *_: types.SimpleNamespace(
        room=limit - memory.anonymous(os.getpid())
    )
    for step in run.steps(24, progress=False):
        print("began", step)
        leaked.append(b"x" * (int(sys.argv[2]) * MIB))
        assert memory.anonymous(os.getpid()) < limit
        run.log(result=ray.get(actor.train.remote(step)))
"""


@pytest.mark.long
@pytest.mark.parametrize("command", ["guard", "launch"])
def test_a_supervised_script_outlives_its_leak_and_an_error(
    cluster, tmp_path, run_dir, faults, command
):
    (calm := tmp_path / "calm").mkdir()
    (script := tmp_path / "train.py").write_text(LEAKY_DRIVER)
    env = BARE_RAY | {"RAY_ADDRESS": cluster, "PYTHONPATH": f".:{BARE_RAY['PYTHONPATH']}"}
    run_python(calm, script, calm, 0, env=env)
    arm(faults.folder, "train-22", "oom")
    words = "-m", "raykeep", command, "--dir", tmp_path / command, "--restarts=1", "--"
    piped = "bash", "-c", '"$@" | cat', "bash", sys.executable, script, tmp_path, 40
    job = run_python(tmp_path, *words, *piped, env=env)
    assert metrics(run_dir) == metrics(calm / "run")
    assert [*map(int, re.findall(r"began (\d+)", job.stdout))] == sorted([*range(24), 22])
    assert warnings(run_dir, "actor", "kind")[:2] == [("driver", "creep"), ("driver", "restarted")]
    assert "warning: the driver has grown 40" in job.stderr
    assert incidents(run_dir, "cause", "step", "outcome") == [("gpu_oom", 22, "recovered")]
