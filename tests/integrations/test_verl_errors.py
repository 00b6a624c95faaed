"""verl's V1 trainer swallows an agent loop's errors, and would train on what is left."""

import importlib.util

import pytest

from tests.support.faults import Faults
from tests.support.runs import cli, incidents, run_python, status
from tests.support.verl_job import PLAIN, environment, overrides, pushes, write_task

pytestmark = [
    pytest.mark.trainer,
    pytest.mark.verl,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not importlib.util.find_spec("verl"), reason="needs verl"),
]


def test_errors_that_pass_change_no_bit_and_one_that_stays_stops_the_run(
    tmp_path, run_dir, faults, timeouts
):
    timeouts(service=1.0)
    task = write_task(tmp_path)
    (plain := tmp_path / "plain").mkdir()
    calm = Faults(plain / "faults")
    words = overrides(task, steps=3, strategy="fsdp", v1=True)
    run_python(plain, *PLAIN, *words, env=environment(calm, "verl_repeat"), cwd=plain)

    for name in ("reward-1.0", "reward-1.1", "tool-1.0", "update-2.0", "reward-3.always"):
        (faults.folder / name).touch()
    words = overrides(task, steps=5, strategy="fsdp", v1=True)
    words += ["reward.custom_reward_function.path=pkg://tests.support.verl_outages"]
    env = environment(faults, "verl_repeat", "verl_outages")
    command = "-m", "raykeep", "verl", "--dir", run_dir, *words
    job = run_python(tmp_path, *command, env=env, cwd=tmp_path, code=1)

    assert dict(pushes(faults)) == dict(pushes(calm))
    now = status(run_dir)
    assert (now["state"], now["cause"], now["step"], now["launch"]) == ("failed", "service", 3, 1)
    assert incidents(run_dir, "cause", "step", "outcome") == [
        ("gpu_oom", 2, "recovered"),
        ("service", 3, "recovered"),
        ("service", 3, "lost"),
    ]
    retried = {w["actor"] for w in now["warnings"] if (w["kind"], w["step"]) == ("retried", 1)}
    assert retried == {"agent_loop_worker_0", "reward_loop_worker_0"}
    for report in (job.stderr, cli("status", run_dir).stdout, cli("explain", run_dir).stdout):
        assert report.count("requests.exceptions.ConnectionError") >= 2
        assert ("the first try" in report, "the second try" in report) == (True, True)
