"""The example with its own data and rewards, LoRA and all the trimmings, on the tiny model."""

import json
import os
import signal

import peft
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from raykeep.cli.main import main
from tests.support.grpo import train_here, weights
from tests.support.runs import ROOT, Job, metrics, status
from tests.support.tiny_model import ONE_THREAD

STEPS = 24


@pytest.mark.long
def test_it_resumes_exactly_and_leaves_an_adapter(
    cluster, tiny_model, tmp_path, run_dir, capfd, monkeypatch
):
    monkeypatch.chdir(ROOT)
    rows = (ROOT / "examples/own_task/capitals.csv").read_text() + "What " * 40 + ",Nowhere\n"
    (tmp_path / "rows.csv").write_text(rows)
    settings = f"model={tiny_model}", f"steps={STEPS}", "sampling.max_new_tokens=4"
    settings += (
        f"data.path={tmp_path}/rows.csv",
        "data.max_prompt_tokens=20",
        "training.kl_weight=0",
    )
    settings += (
        "training.bf16=true",
        "training.gradient_checkpointing=true",
        "rollout.colocate=true",
        *ONE_THREAD,
    )
    command = "-m", "raykeep.run", "examples/own_task/config.yaml", *settings
    calm, env = tmp_path / "calm", {"RAY_ADDRESS": cluster}
    train_here(*command[2:], "training.learning_rate=0.02", f"run_dir={calm}")
    assert "prompts have more than 20 tokens" in (said := capfd.readouterr().err)
    assert ("rows.csv, line 22" in said, status(calm)["summary"]["prompts_too_long"]) == (
        True,
        1,
    )

    with Job(
        tmp_path, *command, "training.learning_rate=0.02", f"run_dir={run_dir}", env=env
    ) as job:
        job.until(lambda: status(run_dir)["step"] >= 6, "step 6")
        os.kill(status(run_dir)["driver_pid"], signal.SIGKILL)
        assert "resuming" in job.finish().stderr
    rows = metrics(calm)
    assert (weights(run_dir), metrics(run_dir)) == (weights(calm), rows)
    samples = (run_dir / "samples.jsonl").read_text()
    assert samples == (calm / "samples.jsonl").read_text()
    assert [json.loads(line)["step"] for line in samples.splitlines()[::4]] == list(range(STEPS))
    board = EventAccumulator(str(run_dir / "tensorboard")).Reload()
    assert [each.value for each in board.Scalars("reward")] == pytest.approx(
        [r["reward"] for r in rows]
    )

    assert [row["step"] for row in rows if "held_out" in row] == list(range(3, STEPS, 4))
    rates = [rows[step]["learning_rate"] for step in (0, 2, 13)]
    assert rates == pytest.approx([0.01, 0.02, 0.01])
    assert rows[-1]["reward/brevity"] > rows[0]["reward/brevity"]

    for manifest in run_dir.glob("actors/policy/checkpoints/*/manifest.json"):
        arrays = json.loads(manifest.read_text())["body"]["arrays"]
        # The adapter's matrices and their moments all have its rank as one side.
        assert all(8 in a["shape"] for key, a in arrays.items() if a["shape"] and key != "@book")
    base, tokens = AutoModelForCausalLM.from_pretrained(tiny_model), torch.tensor([[2, 3, 7, 5]])
    before = base(tokens).logits
    adapted = peft.PeftModel.from_pretrained(base, run_dir / "adapter")(tokens).logits
    merged = AutoModelForCausalLM.from_pretrained(run_dir / "model").float()(tokens).logits
    assert (merged - adapted).abs().max() < 0.05 * (before - adapted).abs().max()
    assert main(["export", str(run_dir), str(tmp_path / "out")]) == 0
    base = AutoModelForCausalLM.from_pretrained(tiny_model)
    assert torch.equal(
        peft.PeftModel.from_pretrained(base, tmp_path / "out")(tokens).logits, adapted
    )
