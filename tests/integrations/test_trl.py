"""TRL's real GRPOTrainer under `raykeep launch`, beside its plain run."""

import json
import signal
import sys

import pytest

from tests.support.faults import wait_for
from tests.support.runs import incidents, status, survivors
from tests.support.trainer_job import SCRIPT, TrainerJob, free_port, torchrun

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
TWICE = json.dumps({"num_iterations": 2, "beta": 0.1})


def test_two_ranks_end_with_their_plain_runs_weights_after_a_kill(tmp_path):
    job = TrainerJob(tmp_path, torchrun(SCRIPT, "ddp", TWICE))
    job.plain()
    with job.launched(kill=["update:8"]) as launched:
        launched.finish()
    job.assert_the_same_weights()
    assert job.updates == 11
    assert "raykeep: level Steps" in launched.stderr
    found = incidents(job.run_dir, "actor", "cause", "step", "steps_lost")
    assert found == [("rank 1", "killed", 7, 0)]
    now = status(job.run_dir)
    assert (now["state"], now["step"], now["warnings"]) == ("finished", 10, [])


@pytest.mark.transformers
@pytest.mark.parametrize("settings", ["{}", TWICE])
def test_every_fault_costs_at_most_its_step(tmp_path, settings):
    job = TrainerJob(tmp_path, torchrun(SCRIPT, "ddp", settings))
    job.plain()
    job.through_every_fault()
    job.assert_the_same_weights()
    job.assert_the_same_weights("checkpoint-4/*.safetensors")
    assert job.updates == 14
    assert incidents(job.run_dir, "cause", "steps_lost") == [("killed", 0)] * 5
    assert status(job.run_dir)["warnings"] == []


@pytest.mark.transformers
@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2", "zero2", "zero3"])
def test_sharded_ranks_come_back_from_the_fast_tier_and_the_run_folder(tmp_path, layout):
    """Everything gets SIGTERM at once, as at a time limit, so no rank can save."""
    job = TrainerJob(tmp_path, torchrun(SCRIPT, layout, TWICE))
    job.plain()
    with job.launched(kill=["update:4"], hold=["update:9"]) as launched:
        job.held("update:9")
        everyone = launched.signal_everything(signal.SIGTERM)
        launched.finish(75)
    wait_for(lambda: not survivors(everyone), "the fast tier's end")
    with job.launched() as launched:
        launched.finish()
    job.assert_the_same_weights()
    assert job.updates == 12
    assert status(job.run_dir)["warnings"] == []


@pytest.mark.transformers
@pytest.mark.parametrize("launcher", ["python", "accelerate", "a pipe"])
def test_each_launcher_goes_on_after_a_kill(tmp_path, launcher):
    settings = json.dumps({"lora": True, "steps_per_generation": 6})
    accelerate = "accelerate", "launch", "--multi_gpu", "--num_processes=2"
    script = '"$@" | tee log; sleep 1; echo >>$OUT/then'
    command = {
        "python": [sys.executable, SCRIPT, "one", settings],
        "accelerate": [*accelerate, f"--main_process_port={free_port()}", SCRIPT, "ddp", settings],
        "a pipe": ["bash", "-c", script, "-", *torchrun(SCRIPT, "ddp", settings)],
    }[launcher]
    job = TrainerJob(tmp_path, command)
    job.plain()
    with job.launched(kill=["update:5", "final-save:1"]) as launched:
        launched.finish()
    job.assert_the_same_weights()
    assert job.updates == 11
    assert incidents(job.run_dir, "cause") == ["killed"] * 2
    assert launcher != "a pipe" or (tmp_path / "out/then").read_text() == "\n"
