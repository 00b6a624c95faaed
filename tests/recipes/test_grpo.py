import json
import statistics

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.grpo import ACTORS, GRPO, run_with_kills, weights
from tests.support.runs import cli, metrics, run_python, status
from tests.support.tiny_model import tiny_overrides

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_kills_change_nothing_and_a_larger_steps_goes_on(cluster, tiny_model, tmp_path, run_dir):
    overrides, calm = tiny_overrides(tiny_model), tmp_path / "calm"

    def run_calmly(*more, code=0):
        command = (*GRPO, f"run_dir={calm}", *overrides, *more)
        return run_python(tmp_path, *command, code=code, env={"RAY_ADDRESS": cluster})

    assert "step 20/20, 00:00 left, reward" in run_calmly("steps=20").stderr
    assert "already finished 20 steps" in run_calmly("steps=20").stdout
    refusal = run_calmly("seed=1", "training.clip=0.3", code=1).stderr
    assert "seed was 0 and is now 1; training.clip was 0.2 and is now 0.3" in refusal
    run_calmly("steps=60")

    run_with_kills(tmp_path, run_dir, [*overrides, "steps=60"], every=5)
    assert weights(run_dir) == weights(calm)
    assert metrics(run_dir) == metrics(calm)
    assert [row["step"] for row in metrics(run_dir)] == list(range(60))
    rewards = [row["reward"] for row in metrics(run_dir)]
    assert statistics.mean(rewards[-10:]) > statistics.mean(rewards[:10]) + 0.1

    assert "as of step 60 of 60" in cli("export", run_dir, tmp_path / "exported").stdout
    assert (tmp_path / "exported/model.safetensors").read_bytes() == weights(calm)
    assert cli("verify", run_dir).returncode == 0

    report = json.loads(cli("status", run_dir, "--json").stdout)
    assert (report["state"], report["step"]) == ("finished", 60)
    assert {actor["name"]: actor["restarts"] for actor in report["actors"]} == dict.fromkeys(
        ACTORS, 1
    )
    assert "finished, 60 of 60 steps" in cli("status", run_dir).stdout


def test_the_default_run_learns_and_leaves_a_model(tmp_path, run_dir):
    job = run_python(tmp_path, *GRPO, f"run_dir={run_dir}")
    summary = status(run_dir)["summary"]
    assert summary["held_out_after"] >= summary["held_out_before"] + 0.3
    assert f"{summary['held_out_after']:.2f} after" in job.stdout

    model = AutoModelForCausalLM.from_pretrained(run_dir / "model")
    tokenizer = AutoTokenizer.from_pretrained(run_dir / "model")
    chat = [{"role": "system", "content": ""}, {"role": "user", "content": "What is 2 + 4?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**inputs, max_new_tokens=10)[0, inputs["input_ids"].shape[1] :]
    assert "6" in tokenizer.decode(answer)
