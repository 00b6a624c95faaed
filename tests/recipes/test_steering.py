"""GRPO is rolled back, forked, changed, exported by step, and survives a planted divergence."""

import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from raykeep import RaykeepError
from raykeep.cli.main import main
from raykeep.store.folder import RunFolder
from tests.support.grpo import GRPO, train_here, weights
from tests.support.runs import ROOT, cli, metrics, run_python, status
from tests.support.tiny_model import tiny_overrides

pytestmark = [pytest.mark.steering, pytest.mark.timeout(600)]

REWARD = """
def sixes(completions, trainer_state, **_):
    return [float("6" in each) for each in completions]
"""


def command(*words):
    assert main([*map(str, words)]) == 0


def tensors(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def are_equal(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[k], other[k]) for k in one)


@pytest.mark.parametrize("more", ["policy.ranks=2", "training.overlap=true"])
def test_a_rollback_gives_the_same_bits_and_a_fork_its_own(
    cluster, tiny_model, run_dir, tmp_path, more
):
    def train(path, *overrides):
        settings = *tiny_overrides(tiny_model), "snapshots.every=2", more, f"run_dir={path}"
        train_here("grpo", *settings, *overrides)

    train(run_dir, "steps=2")
    at_two = tensors(run_dir / "model")
    train(run_dir, "steps=6")
    assert are_equal(tensors(run_dir / "previous-model"), at_two)
    result, rows, samples = weights(run_dir), metrics(run_dir), RunFolder(run_dir).samples
    written, fork = samples.read_text(), tmp_path / "fork"
    command("export", run_dir, tmp_path / "out", "--step", 2)
    assert are_equal(tensors(tmp_path / "out"), at_two)
    command("fork", run_dir, fork, "--step", 2)
    command("rollback", run_dir, "--step", 2)
    assert not (run_dir / "model").exists()
    assert weights(run_dir / "set-aside/1-step-6") == result
    train(run_dir, "steps=6")
    assert (weights(run_dir), metrics(run_dir), samples.read_text()) == (result, rows, written)
    shutil.rmtree(run_dir)
    train(fork, "steps=6", "training.learning_rate=1e-2", "allow_change=true")
    assert (metrics(fork)[:2], weights(fork) != result) == (rows[:2], True)
    assert [row["learning_rate"] for row in metrics(fork)] == [3e-3] * 2 + [1e-2] * 4
    assert metrics(fork)[2]["reward"] == rows[2]["reward"]
    command("verify", fork)


def test_other_settings_data_and_rewards_take_effect_on_purpose(
    cluster, tiny_model, run_dir, tmp_path
):
    reward, data = tmp_path / "reward.py", tmp_path / "rows.csv"
    reward.write_text(REWARD)
    data.write_text("prompt,answer\n" + "".join(f"What is {n} ?,{n}\n" for n in range(7)))
    settings = *tiny_overrides(tiny_model), f"run_dir={run_dir}", "training.overlap=true"
    settings += f"data.path={data}", f"reward.functions=[{reward}:sixes]", "task.held_out=0"
    settings += "training.schedule=linear", "training.decay_steps=1000"
    train_here("grpo", *settings, "steps=2")
    reward.write_text(REWARD.replace("float(", "5 + float("))
    data.write_text("prompt,answer\n" + "".join(f"{n} + {n} ?,{n}\n" for n in range(5)))
    with pytest.raises(RaykeepError, match=r"data_rows was '7 rows.*reward_code was 'reward\.py"):
        train_here("grpo", *settings, "steps=4")
    changed = "sampling.max_new_tokens=1", "sampling.group_size=4", "training.kl_weight=0"
    changed += "training.weight_decay=30", "training.learning_rate=4e-3"
    words = "run", "grpo", *settings, *changed, "steps=4", "--allow-change"
    refused = cli(*words, "lora.rank=2")
    assert "lora.rank was 0 and is now 2. The run's state cannot take" in refused.stderr
    before = tensors(run_dir / "model")["model.norm.weight"]
    job = run_python(tmp_path, "-m", "raykeep", *words, env={"RAY_ADDRESS": cluster})
    assert "a change of course after step 2" in job.stderr
    rows = metrics(run_dir)
    assert [row["reward"] >= 5 for row in rows] == [False, False, True, True]
    assert [(row["length"], row["kl"]) for row in rows[2:]] == [(1, 0), (1, 0)]
    assert all("+" in line for line in RunFolder(run_dir).samples.read_text().splitlines()[8:])
    shrunk = tensors(run_dir / "model")["model.norm.weight"].mean() / before.mean()
    assert shrunk == pytest.approx((1 - 30 * 4e-3) ** 4, abs=0.02)
    (change,) = status(run_dir)["changes"]
    assert len(change["new"]) == 7
    train_here("grpo", *settings, *changed, "steps=5")  # which are now the run's own


def test_an_adapter_is_exported_by_step(cluster, tiny_model, run_dir, tmp_path):
    settings = *tiny_overrides(tiny_model), f"run_dir={run_dir}", "snapshots.every=2"
    settings += "lora.rank=2", "lora.alpha=7", "policy.ranks=2"
    train_here("grpo", *settings, "steps=2")
    shutil.copytree(run_dir / "adapter", tmp_path / "then")
    merged = tensors(run_dir / "model")
    train_here("grpo", *settings, "steps=4")
    for _ in range(2):  # it replaces its own
        command("export", run_dir, tmp_path / "adapter", "--step", 2)
    command("export", run_dir, tmp_path / "merged", "--step", 2, "--merge")

    def logits(adapter):
        base = AutoModelForCausalLM.from_pretrained(tiny_model)
        return peft.PeftModel.from_pretrained(base, adapter)(torch.tensor([[2, 3, 7]])).logits

    assert torch.equal(logits(tmp_path / "adapter"), logits(tmp_path / "then"))
    assert not torch.equal(logits(tmp_path / "adapter"), logits(run_dir / "adapter"))
    torch.testing.assert_close(tensors(tmp_path / "merged"), merged)
    assert main(["export", str(run_dir), str(tmp_path / "then"), "--step", "2"]) == 1


@pytest.mark.parametrize("factor", ["nan", "0.0"])
def test_a_planted_divergence_ends_unattended_with_a_healthy_model(
    cluster, tiny_model, run_dir, tmp_path, factor
):
    """One step's update turns the weights to NaN, or wipes out all that they have learnt."""
    (reward := tmp_path / "reward.py").write_text(REWARD)
    settings = *tiny_overrides(tiny_model), f"reward.functions=[{reward}:sixes]", "steps=70"
    settings += "training.kl_weight=0", "snapshots.every=5", "snapshots.keep=1", "--restarts=0"
    settings += "divergence.rollbacks=1", "divergence.patience=4", "divergence.collapse=reward"
    site = f"{ROOT / 'tests/support/planted'}:{ROOT}"
    env = {"RAY_ADDRESS": cluster, "PYTHONPATH": site, "PLANTED": f"50 {factor}"}
    job = run_python(tmp_path, *GRPO, *settings, f"run_dir={run_dir}", env=env)
    now, rows = status(run_dir), metrics(run_dir)
    assert ("are NaN" if factor == "nan" else "reward has collapsed") in job.stderr
    assert [(each["by"], 50 in each["skipped"]) for each in now["rollbacks"]] == [
        ("divergence", True)
    ]
    assert [row["step"] for row in rows] == list(range(70))
    assert (now["state"], now["summary"]["held_out_after"]) == ("finished", 1)
    assert all(each.isfinite().all() for each in tensors(run_dir / "model").values())
