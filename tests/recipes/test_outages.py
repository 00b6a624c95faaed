"""GRPO under `raykeep run`, with a reward whose service goes down for a while."""

import pytest

from tests.support.grpo import GRPO, train_here, weights
from tests.support.runs import Job, incidents, status
from tests.support.tiny_model import tiny_overrides

REWARD = """
import pathlib, socket, urllib.request

def judged(completions, trainer_state):
    if trainer_state.global_step == 1 and pathlib.Path(__file__).with_name("down").exists():
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            opener.open(f"http://127.0.0.1:{deaf.getsockname()[1]}/")
    return [len(str(each)) % 3 for each in completions]
"""


@pytest.mark.long
def test_a_run_waits_for_its_rewards_service(cluster, tmp_path, run_dir, tiny_model, timeouts):
    timeouts(service=2.0)
    (tmp_path / "mine.py").write_text(REWARD)
    words = *tiny_overrides(tiny_model), "steps=3", f"reward.functions=[{tmp_path}/mine.py:judged]"
    train_here("grpo", *words, f"run_dir={tmp_path / 'calm'}")
    (tmp_path / "down").touch()
    with Job(tmp_path, *GRPO, *words, f"run_dir={run_dir}", env={"RAY_ADDRESS": cluster}) as job:
        job.until(lambda: "for the service to come back" in job.stderr, "the wait")
        (tmp_path / "down").unlink()
        job.finish()
    assert incidents(run_dir, "cause", "step", "outcome") == [("service", 1, "recovered")]
    assert "Connection refused" in status(run_dir)["incidents"][0]["evidence"][0]
    assert weights(run_dir) == weights(tmp_path / "calm")
