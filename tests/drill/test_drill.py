"""A short seeded campaign, and the mistakes that a drill must catch."""

import json
import sys

import pytest

from raykeep.drill.schedule import KINDS
from tests.support.runs import BARE_RAY, ROOT, cli, run_python

JOB = "--", sys.executable, "-m", "tests.support.drilled"
PRELOADED = {"RAYKEEP_PRELOAD": "raykeep.actor.hosts.kept_host raykeep.watchdog.service torch"}


def drill(tmp_path, *arguments, code=0, env=None):
    command = "-m", "raykeep", "drill", "--json", "--dir", tmp_path / "drills", *arguments
    job = run_python(tmp_path, *command, code=code, env=env)
    return json.loads(job.stdout), job.stderr


@pytest.mark.drills
@pytest.mark.timeout(600)
def test_every_kind_of_fault_is_named_and_changes_nothing(tmp_path):
    report, _ = drill(
        tmp_path, "--seed=23", "--faults=20", *JOB, 24, "groups", "dear", env=PRELOADED
    )
    [played] = report["rounds"]
    assert (report["ok"], report["mistakes"], played["problems"]) == (True, [], [])
    done = {each["fault"]["kind"] for each in played["results"] if each["verdict"] != "skipped"}
    assert done == KINDS.keys()
    assert not any((tmp_path / "drills").iterdir())
    assert not (ROOT / "runs/never-used").exists()


def faults_of_the_tier(tmp_path, *variants):
    arguments = "--kinds=lost_tier,damaged_tier", "--faults=2", *JOB, 4, *variants
    report, _ = drill(tmp_path, *arguments, env=BARE_RAY)
    return {each["fault"]["kind"]: each for each in report["rounds"][0]["results"]}


@pytest.mark.drills
def test_a_fast_tier_that_is_lost_or_damaged_changes_nothing(tmp_path):
    results = faults_of_the_tier(tmp_path, "dear")
    assert [each["verdict"] for each in results.values()] == ["right"] * 2
    assert "fast tier" not in results["lost_tier"]["note"]
    assert "passed over the fast tier" in results["damaged_tier"]["note"]


@pytest.mark.drills
def test_a_job_of_cheap_calls_has_no_fast_tier_to_spoil(tmp_path, no_copies):
    found = [(e["verdict"], e["note"][:19]) for e in faults_of_the_tier(tmp_path).values()]
    assert found == [("skipped", "no actor has a copy")] * 2


@pytest.mark.slow
def test_a_users_mistakes_are_named_with_the_actor_and_the_attribute(tmp_path):
    job = "--", "env", f"PYTHONPATH={BARE_RAY['PYTHONPATH']}", *JOB[1:]  # as a shell script may
    arguments = "--kinds=damaged_checkpoint,two", "--faults=3", *job, 6, "mistakes"
    report, said = drill(tmp_path, *arguments, code=1, env=BARE_RAY)
    assert report["mistakes"][0].startswith("careless: look is @readonly, but changes looks.")
    problems = "\n".join(report["rounds"][0]["problems"])
    assert "is the first to differ, in total" in problems
    assert "careless ends with another" in problems
    assert "a suspect: careless changes calls (in add)" in problems
    assert "Again: raykeep drill --seed=0 --faults=3 --kinds=damaged_checkpoint,two -- " in said


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "takes a config, or a command"),
        (["train.py"], "a script goes after two dashes"),
        (["--kinds=kill,fire", "grpo"], "there is no fault 'fire'"),
        (["nowhere.yaml"], "there is no config file nowhere.yaml"),
        (["--", "true"], "needs a job with a kept actor"),
    ],
)
@pytest.mark.slow
def test_bad_input_is_named(tmp_path, arguments, words):
    result = cli("drill", "--dir", tmp_path, *arguments)
    assert (result.returncode, words in result.stderr) == (1, True), result.stderr
