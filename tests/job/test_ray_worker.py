import pytest

from tests.support.runs import run_python

pytestmark = pytest.mark.slow

DRAWS = """
import sys, ray
from raykeep.job.cluster import connected
@ray.remote(num_cpus=0)
class Fresh:
    def draw(self):
        if "torch" in sys.modules:
            return sys.modules["torch"].rand(1).item(), sys.modules["numpy"].random.rand()
with connected(dashboard=False):
    actors = [Fresh.remote() for _ in range(4)]
    draws = [*filter(None, ray.get([each.draw.remote() for each in actors]))]
print(len(draws), len({number for pair in draws for number in pair}))
"""
ANSWERS = """
import sys, ray
from raykeep.job.cluster import connected
with connected(dashboard=False):
    print(ray.get(ray.remote(lambda: "slow" in sys.modules).remote()))
"""


def preloading(folder, others, until):
    """The last module's import lasts until its process is that many seconds old."""
    age = "time.time() - psutil.Process().create_time()"
    (folder / "slow.py").write_text(f"import psutil, time\ntime.sleep(max({until} - ({age}), 0))")
    return {"PYTHONPATH": str(folder), "RAYKEEP_PRELOAD": f"{others} slow"}


def test_workers_wait_for_slow_imports_and_are_forked_with_random_streams_of_their_own(tmp_path):
    env = preloading(tmp_path, "numpy.random torch", until=30)
    job = run_python(tmp_path, "-c", DRAWS, env=env)
    forked, distinct = map(int, job.stdout.split())
    assert (forked >= 3, distinct) == (True, 2 * forked)


def test_workers_start_in_the_raylets_time_though_an_import_hangs(tmp_path):
    job = run_python(tmp_path, "-c", ANSWERS, env=preloading(tmp_path, "", until=3600))
    assert job.stdout.split() == ["False"]
    assert "not registered" not in job.stderr
