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
