"""The main job with a reward and a rollout engine that hang."""

import pytest

from raykeep.recipes.roles import clients
from tests.support.grpo import train_here, weights
from tests.support.runs import status
from tests.support.stuck_rollout import StuckRollout
from tests.support.tiny_model import tiny_overrides

WAYS = "sleeps", "reads_a_socket", "holds_the_gil", "spins", "awaits"
REWARD = f"""
import pathlib
from tests.support import stuck

async def wary(completions, trainer_state, **_):
    how = {WAYS}[trainer_state.global_step % 5]
    if (told := pathlib.Path(__file__).with_name(how)).exists():
        told.unlink()
        if (result := getattr(stuck, how)()) is not None:
            await result
    return [str(each).count("3") for each in completions]
"""


@pytest.mark.long
@pytest.mark.timeout(600)
def test_a_reward_and_an_engine_that_hang_change_no_bit(
    cluster, tmp_path, run_dir, tiny_model, timeouts, monkeypatch, capsys
):
    timeouts(stuck=4, stalled=30)
    (tmp_path / "reward.py").write_text(REWARD)
    words = [
        *tiny_overrides(tiny_model),
        *("steps=7", f"reward.functions=[{tmp_path}/reward.py:wary]", "reward.timeout=1.5"),
    ]
    train_here("grpo", f"run_dir={(calm := tmp_path / 'calm')}", *words)
    for how in WAYS:
        (tmp_path / how).touch()
    monkeypatch.setattr(clients, "Rollout", StuckRollout)
    train_here("grpo", f"run_dir={run_dir}", *words)
    assert weights(run_dir) == weights(calm)
    said = capsys.readouterr().err
    assert said.count("was stuck, and its process is restarted") == len(WAYS)
    assert all(f"\n  {how} (" in said for how in WAYS[:-1])
    (incident,) = status(run_dir)["incidents"]
    assert (incident["cause"], incident["outcome"]) == ("hang", "recovered")
    assert incident["evidence"][0].startswith("rollout.generate is stuck in reads_a_socket (")
