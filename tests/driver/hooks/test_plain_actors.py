import sys

import pytest

from tests.support.runs import incidents, metrics, run_python, status

SCRIPT = """
import os, sys, time, ray, raykeep
from tests.support.faults import Faults

faults = Faults(sys.argv[2])

@ray.remote(num_cpus=0)
class Scorer:
    def score(self, step):
        faults.trip(f"score-{step}")
        return 1

with raykeep.start(sys.argv[1], watch_plain_actors=True) as run:
    scorer, spare = Scorer.options(name="scorer").remote(), Scorer.remote()
    ray.get(spare.score.remote(-1))
    ray.kill(spare)  # which is no death
    for step in run.steps(4, progress=False):
        try:
            run.log(score=ray.get(scorer.score.remote(step)))
        except ray.exceptions.RayActorError:
            run.log(score=0)  # as a trainer does that drops the samples which failed
"""


@pytest.mark.slow
def test_no_step_is_committed_after_the_death_of_one(cluster, tmp_path, run_dir, faults):
    def launch(code):
        arguments = "-c", SCRIPT, run_dir, faults.folder
        return run_python(tmp_path, *arguments, code=code, env={"RAY_ADDRESS": cluster})

    faults.arm("score-2")
    assert "scorer has died" in launch(1).stderr
    assert (status(run_dir)["state"], status(run_dir)["step"]) == ("failed", 2)
    launch(0)
    assert [row["score"] for row in metrics(run_dir)] == [1] * 4


@pytest.mark.slow
def test_a_supervisor_restarts_the_job_and_the_incident_says_so(cluster, tmp_path, run_dir, faults):
    faults.arm("score-2")
    guard = "-m", "raykeep", "guard", "--dir", tmp_path / "guard", "--restarts=1", "--"
    script = sys.executable, "-c", SCRIPT, run_dir, faults.folder
    run_python(tmp_path, *guard, *script, env={"RAY_ADDRESS": cluster})
    assert incidents(run_dir, "actor", "outcome", "steps_lost") == [("scorer", "recovered", 0)]
    assert [row["score"] for row in metrics(run_dir)] == [1] * 4
