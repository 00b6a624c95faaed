import difflib
import signal

import pytest
import safetensors.torch
import torch

from tests.support.runs import ROOT, Job, incidents, kill_actor, run_python, status
from tests.support.states import assert_same

PLAIN, KEPT = ROOT / "examples/trainer_plain.py", ROOT / "examples/trainer_kept.py"


def test_a_few_lines_make_a_trainer_outlive_a_kill_with_the_same_result(cluster, tmp_path, run_dir):
    changes = difflib.ndiff(PLAIN.read_text().splitlines(), KEPT.read_text().splitlines())
    assert len([line for line in changes if line.startswith("+ ") and line[2:]]) <= 8

    env = {"RAY_ADDRESS": cluster}
    run_python(tmp_path, PLAIN, tmp_path / "plain", env=env)
    with Job(tmp_path, KEPT, run_dir, env=env) as job:
        job.until(lambda: status(run_dir)["step"] >= 5, "step 5")
        kill_actor(run_dir, "policy/1")
        job.finish()
    assert incidents(run_dir, "actor", "outcome") == [("policy/1", "recovered")]
    plain, kept = (torch.load(folder / "policy.pt") for folder in (tmp_path / "plain", run_dir))
    torch.testing.assert_close(kept, plain, rtol=0, atol=0)
    assert (kept["weight"] - 1).abs().max() < 0.1


@pytest.mark.trainer
@pytest.mark.deepspeed
@pytest.mark.timeout(900)
def test_a_deepspeed_trainer_outlives_kills_in_a_process_for_each_iteration(
    cluster, tmp_path, tiny_model
):
    """Each iteration has a run folder, and starts from the model of the one before."""

    def job(script, iteration):
        model = tmp_path / f"{script}-{iteration - 1}/model" if iteration else tiny_model
        arguments = model, tmp_path / f"{script}-{iteration}", 40 if not iteration else 2
        script = ROOT / f"examples/zero_trainer/{script}.py"
        return Job(tmp_path, script, *arguments, env={"RAY_ADDRESS": cluster})

    run_dir = tmp_path / "kept-0"
    with job("kept", 0) as first:
        for victim in ("policy/0", "engine", None):
            step = status(run_dir)["step"] + 3
            first.until(lambda step=step: status(run_dir)["step"] >= step, f"step {step}")
            kill_actor(run_dir, victim) if victim else first.process.kill()
        first.finish(-signal.SIGKILL)
    # The outer loop begins again, and a finished iteration only exports its model again.
    for each in [("kept", 0), ("kept", 0), ("kept", 1), ("plain", 0), ("plain", 1)]:
        with job(*each) as running:
            running.finish()
    assert incidents(run_dir, "actor", "outcome", "steps_lost")[:2] == [
        (name, "recovered", 0) for name in ("policy/0", "engine")
    ]
    kept, plain, untrained = (
        safetensors.torch.load_file(each / "model.safetensors")
        for each in (tmp_path / "kept-1/model", tmp_path / "plain-1/model", tiny_model)
    )
    assert_same(dict(sorted(kept.items())), dict(sorted(plain.items())))
    assert not any(torch.equal(kept[name], untrained[name].bfloat16()) for name in kept)
