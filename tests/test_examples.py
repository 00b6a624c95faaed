import difflib

import torch

from tests.support.runs import ROOT, Job, incidents, kill_actor, run_python, status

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
