import shutil
import subprocess

import pytest

from tests.support.runs import BARE_RAY, run_python

pytestmark = pytest.mark.slow

THE_WORKER = "from raykeep._ray import worker"
DRAWS = """
import sys, ray
from raykeep.driver.cluster.connection import connected
@ray.remote(num_cpus=0)
class Fresh:
    def draw(self):
        if "torch" in sys.modules:
            return sys.modules["torch"].rand(1).item(), sys.modules["numpy"].random.rand()
with connected(ray_init={"include_dashboard": False}):
    actors = [Fresh.remote() for _ in range(4)]
    draws = [*filter(None, ray.get([each.draw.remote() for each in actors]))]
print(len(draws), len({number for pair in draws for number in pair}))
"""
ANSWERS = """
import sys, ray
from raykeep.driver.cluster.connection import connected
with connected(ray_init={"include_dashboard": False}):
    print(ray.get(ray.remote(lambda: "slow" in sys.modules).remote()))
"""
FORKS = """
import os, ray
from raykeep._ray import worker
os.environ[worker.WORKER_VARIABLE] = os.devnull
can_fork = worker._preload(["theirs"])
print(can_fork, len({worker._id_in_a_fork() for _ in range(3)}), ray.actor.ActorClassID.__name__)
"""


@pytest.mark.parametrize(
    ("code", "always_forks"),
    [("@ray.remote\nclass Unused: ...", True), ("ray.NodeID.from_random()", False)],
)
def test_no_two_workers_are_forked_with_one_id(tmp_path, code, always_forks):
    (tmp_path / "theirs.py").write_text(f"import ray\n{code}")
    env = {"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"}
    said = run_python(tmp_path, "-c", FORKS, env=env).stdout.split()
    # Ray 2.43 gives forks the same ids once it has drawn one, and later releases do not.
    assert said == ["True", "3", "ActorClassID"] or (said[:2], always_forks) == (
        ["False", "1"],
        False,
    )


def preloading(folder, others, until):
    """The last module's import lasts until its process is that many seconds old."""
    age = "time.time() - psutil.Process().create_time()"
    (folder / "slow.py").write_text(f"import psutil, time\ntime.sleep(max({until} - ({age}), 0))")
    return {"PYTHONPATH": f"{folder}:{BARE_RAY['PYTHONPATH']}", "RAYKEEP_PRELOAD": f"{others} slow"}


def with_waits(folder, script, waits):
    """Return a script whose raylet starts each worker through a program that sets these waits."""
    if not waits:
        return script
    program = folder / "worker_with_waits.py"
    program.write_text(f"{THE_WORKER}\nvars(worker).update({waits})\nworker.main()")
    return f"{THE_WORKER}\nworker.__file__ = {str(program)!r}\n{script}"


def shortened_and_real(shortened, real):
    return [
        pytest.param(*shortened, id="shortened"),
        pytest.param(*real, id="real", marks=pytest.mark.drills),
    ]


@pytest.mark.parametrize(
    ("waits", "until"), shortened_and_real([{"_FIRST_WAIT": 0.5}, 6], [{}, 30])
)
def test_workers_wait_for_slow_imports_and_are_forked_with_random_streams_of_their_own(
    tmp_path, waits, until
):
    modules = "numpy.random numpy.absent absent.absent torch pyarrow"  # the last has a thread
    env = preloading(tmp_path, modules, until)
    job = run_python(tmp_path, "-c", with_waits(tmp_path, DRAWS, waits), env=env)
    forked, distinct = map(int, job.stdout.split())
    assert (forked >= 3, distinct) == (True, 2 * forked)


BRIEF = {"_FIRST_WAIT": 0.5, "_WHOLE_WAIT": 2}


@pytest.mark.parametrize("waits", shortened_and_real([BRIEF], [{}]))
def test_workers_start_in_the_raylets_time_though_an_import_hangs(tmp_path, waits):
    env = preloading(tmp_path, "", until=3600)
    job = run_python(tmp_path, "-c", with_waits(tmp_path, ANSWERS, waits), env=env)
    assert job.stdout.split() == ["False"]
    assert "not registered" not in job.stderr


# As much of CUDA's driver and of NVML as the template asks.
DRIVER = """
static int has_started, nvml_starts;
int cuInit(int flags) { has_started = 1; return 0; }
int cuCtxGetCurrent(void **context) { return has_started ? 0 : 3; }
int nvmlInit(void) { nvml_starts++; return 0; }
int nvmlShutdown(void) { return nvml_starts ? (nvml_starts--, 0) : 1; }
"""
# As torch does, it counts the GPUs through NVML if it is told to, and otherwise starts CUDA.
COUNTS = """
import ctypes, os
cuda, nvml = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnvidia-ml.so.1")
for _ in range(2):
    nvml.nvmlInit() if os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") == "1" else cuda.cuInit(0)
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(("more", "can_fork"), [("", True), ("cuda.cuInit(0)", False)])
def test_workers_are_forked_only_while_cuda_has_not_started(tmp_path, more, can_fork):
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        command = "cc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{name}", "-o", tmp_path / name
        subprocess.run(command, input=DRIVER, text=True, check=True)
    (tmp_path / "theirs.py").write_text(COUNTS + more)
    env = dict.fromkeys(["PYTHONPATH", "LD_LIBRARY_PATH"], str(tmp_path))
    script = f"{FORKS}import theirs\nprint(theirs.nvml.nvmlShutdown())"
    said = run_python(tmp_path, "-c", script, env=env).stdout.split()
    assert (said[0], said[-1]) == (str(can_fork), "1")


TEMPLATE = """
import psutil, ray, sys
from raykeep.driver.cluster.connection import connected
@ray.remote(num_cpus=0)
class Fresh:
    def is_forked(self):
        return "theirs" in sys.modules
with connected(ray_init={"include_dashboard": False}):
    actors = [Fresh.remote() for _ in range(3)]
    print(any(ray.get([each.is_forked.remote() for each in actors])))
    others = psutil.Process().children(recursive=True)
    living = (each for each in others if each.status() != "zombie")
    print(sum("--raykeep-idle-template" in each.cmdline() for each in living))
"""


@pytest.mark.long
def test_a_template_that_cannot_fork_drops_its_imports_and_workers_start_plainly(tmp_path):
    sleeps = "threading.Thread(target=time.sleep, args=[99], daemon=True).start()"
    (tmp_path / "theirs.py").write_text(f"import threading, time\n{sleeps}")
    env = {"PYTHONPATH": f"{tmp_path}:{BARE_RAY['PYTHONPATH']}", "RAYKEEP_PRELOAD": "theirs"}
    assert run_python(tmp_path, "-c", TEMPLATE, env=env).stdout.split() == ["False", "1"]


ON_GPUS = """
import ray, sys, torch
from raykeep.driver.cluster.connection import connected
@ray.remote(num_cpus=0, num_gpus=1)
class Fresh:
    def look(self):
        assert (torch.ones(2, device="cuda").sum().item(), torch.cuda.device_count()) == (2, 1)
        return "theirs" in sys.modules, str(torch.cuda.get_device_properties(0).uuid)
with connected(ray_init={"include_dashboard": False}):
    ray.get(ray.remote(max_calls=1)(lambda: None).remote())  # the first worker is plain
    actors = [Fresh.remote() for _ in range(int(ray.cluster_resources()["GPU"]))]
    forked, gpus = zip(*ray.get([each.look.remote() for each in actors]))
print(any(forked), len({*gpus}) == len(actors))
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("call", "is_forked"), [("is_available", True), ("init", False)])
def test_each_worker_gets_its_own_gpu_whatever_the_imports_do(tmp_path, call, is_forked):
    (tmp_path / "theirs.py").write_text(f"import torch\ntorch.cuda.{call}()")
    env = {"PYTHONPATH": f"{tmp_path}:{BARE_RAY['PYTHONPATH']}", "RAYKEEP_PRELOAD": "theirs"}
    assert run_python(tmp_path, "-c", ON_GPUS, env=env).stdout.split() == [str(is_forked), "True"]
