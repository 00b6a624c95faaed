"""A release of Ray that lacks a private part costs only the feature that needs it, and says so."""

import pytest
import ray

import raykeep
from raykeep._ray import gcs, private
from tests.support.actors import Tally
from tests.support.runs import incidents, run_python

pytestmark = pytest.mark.fit

# It runs first in every Python process of the job. To raykeep, Ray has then dropped every optional
# part. To Ray, its dashboard's dependencies are not installed.
ANOTHER_RAY = """
import sys
sys.modules["aiohttp_cors"] = None

class Finder:
    def find_spec(self, name, path, target=None):
        if name != "raykeep._ray.private":
            return None
        from importlib.machinery import PathFinder
        spec = PathFinder.find_spec(name, path)
        run = spec.loader.exec_module
        def run_and_move(module):
            run(module)
            for part in [*module.OF_ANY_CLUSTER, *module.OF_AN_EMBEDDED_CLUSTER, module.NODE]:
                # Without these two, Ray would look outward.
                if part not in (module.CLUSTER_MODE, module.START_DASHBOARD):
                    object.__setattr__(part, "path", f"{part.path}_that_has_moved")
        spec.loader.exec_module = run_and_move
        return spec

sys.meta_path.insert(0, Finder())
"""
JOB = """
import sys, ray, raykeep
from tests.support.actors import Tally
from tests.support.faults import Faults

faults = Faults(sys.argv[2])
with raykeep.start(sys.argv[1]) as run:
    tally = Tally.options(name="tally", num_cpus=0.1).remote(faults)
    print([ray.get(tally.add.remote(step))[0] for step in run.steps(3)])
"""


@pytest.mark.long
def test_an_actor_recovers_on_a_ray_without_any_optional_part(tmp_path, run_dir, faults):
    (tmp_path / "sitecustomize.py").write_text(ANOTHER_RAY)
    faults.arm("in-add-1")
    job = run_python(tmp_path, "-c", JOB, run_dir, faults.folder, env={"PYTHONPATH": str(tmp_path)})
    assert "[1, 2, 3]" in job.stdout
    assert incidents(run_dir, "actor", "outcome", "ray_exit_type") == [("tally", "recovered", None)]
    for part in [*private.OF_ANY_CLUSTER, private.START_RAYLET, private.NODE_PROCESSES]:
        assert job.stderr.count(f"_that_has_moved, so {part.loss}") == 1
    assert "runs without its dashboard, which needs `pip install 'ray[default]'`" in job.stderr


def test_the_tested_releases_have_every_part_but_the_newer_features(cluster):
    assert private.lacking([*private.OF_ANY_CLUSTER, *private.OF_AN_EMBEDDED_CLUSTER]) == []


def test_a_ray_on_which_no_death_would_be_seen_is_refused(cluster, run_dir, monkeypatch):
    monkeypatch.setattr(gcs, "accessor", object)
    refusal = pytest.raises(raykeep.RaykeepError, match=f"Ray {ray.__version__} .* an actor die")
    with refusal, raykeep.start(run_dir):
        pass


def test_an_option_that_ray_lacks_is_named(cluster, run_dir, faults, monkeypatch):
    lacked = private.PrivateApi(private.BUNDLE_LABELS.path, private.BUNDLE_LABELS.loss, "no_such")
    monkeypatch.setattr(private, "BUNDLE_LABELS", lacked)
    with raykeep.start(run_dir), pytest.raises(raykeep.RaykeepError, match="option label_selector"):
        Tally.options(label_selector={"zone": "a"}).group(2, faults)
