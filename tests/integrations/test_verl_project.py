"""A project's own shell script, main module and trainer, with LoRA, a tool and DAPO's filter."""

import importlib.util
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.support.faults import Faults
from tests.support.runs import ROOT, SITE, Job, incidents, metrics, run_python, status
from tests.support.verl_job import broken_rules, environment, overrides, pushes, write_task

pytestmark = [
    *(pytest.mark.trainer, pytest.mark.verl, pytest.mark.timeout(900)),
    pytest.mark.skipif(not importlib.util.find_spec("verl"), reason="needs verl"),
]
PROJECT, STEPS = ROOT / "tests/support/dapo_project", 8


def test_it_ends_with_its_plain_runs_weights_through_every_death(
    tmp_path, run_dir, faults, timeouts
):
    def variables(faults, *plugins):
        found = environment(faults, "verl_repeat", *plugins)
        found["PYTHONPATH"] += f":{SITE}"
        return found | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def after_step(step):
        job.until(lambda: status(run_dir)["step"] >= step, f"step {step}")

    timeouts(stuck=10)
    words = overrides(write_task(tmp_path, rows=40), steps=STEPS, strategy="fsdp", v1=True)
    words += [f"reward.custom_reward_function.path={PROJECT / 'reward.py'}"]
    words += ["actor_rollout_ref.actor.fsdp_config.full_determinism=True"]  # which seeds LoRA
    script = PROJECT / "train.sh", *words, "data.max_response_length=8"
    (plain := tmp_path / "plain").mkdir()
    expected = Faults(plain / "faults")
    run_python(plain, *script, env=variables(expected), cwd=plain, python="bash")
    assert len({checksum for _, checksum in pushes(expected)}) == STEPS + 1

    faults.arm("tool")
    faults.arm("reward")
    faults.of(1).arm("train-2")
    faults.arm("generate-2")
    faults.arm("commit-6")
    command = "-m", "raykeep", "launch", "--dir", run_dir, "--", "bash", *script
    with Job(tmp_path, *command, env=variables(faults, "verl_ledger"), cwd=tmp_path) as job:
        after_step(3)
        (faults.folder / "stuck").touch()
        after_step(6)
        queue = next(p for p in job.everyone() if "SimpleStorageUnit" in " ".join(p.cmdline()))
        queue.send_signal(signal.SIGKILL)
        job.finish()
    assert (broken_rules(faults), faults.armed()) == ([], [])
    assert set(pushes(faults)) == set(pushes(expected))
    assert incidents(run_dir, "outcome", "steps_lost") == [("recovered", 0)] * 7
    found = incidents(run_dir, "actor", "cause")
    assert sorted(found[:2]) == [
        ("agent_loop_worker_0", "killed"),
        ("reward_loop_worker_0", "killed"),
    ]
    assert found[2:6] == [
        *(("policy/1", "killed"), ("server_0", "killed")),
        *(("reward_loop_worker_0", "hang"), ("driver", "killed")),
    ]
    assert "ask_the_judge" in " ".join(incidents(run_dir, "evidence")[4])
    assert status(run_dir)["launch"] == 3
    rows = metrics(run_dir)
    assert [row["dapo/samples_seen"] for row in rows] == [16 * n for n in range(1, STEPS + 1)]
    assert any(row.get("training/filter_groups/evicted_samples") for row in rows)
    assert (run_dir / "model/adapter_model.safetensors").exists()
