"""verl takes the changes that `--allow-change` lists, in its optimizers and everywhere else."""

import importlib.util
import math

import pytest

from tests.support.runs import metrics, run_python, status
from tests.support.verl_job import ACTOR, PPO, environment, overrides, write_task

pytestmark = [
    pytest.mark.trainer,
    pytest.mark.verl,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not importlib.util.find_spec("verl"), reason="needs verl"),
]


def test_ppo_takes_new_rates_losses_sampling_and_length(tmp_path, run_dir, faults):
    task = write_task(tmp_path)

    def train(steps, *changes):
        words = [*overrides(task, steps=steps, strategy="fsdp"), *PPO, *changes]
        words += [
            "critic.fsdp.full_determinism=false",
            f"{ACTOR}.actor.optim.lr_scheduler_type=cosine",
        ]
        command = "-m", "raykeep", "verl", "--dir", run_dir, *words
        return run_python(tmp_path, *command, env=environment(faults), cwd=tmp_path)

    train(2)
    changes = [f"{ACTOR}.actor.{each}" for each in ("optim.lr=1e-2", "optim.weight_decay=0.5")]
    changes += [f"{ACTOR}.actor.{each}" for each in ("kl_loss_coef=0.5", "clip_ratio=0.1")]
    changes += ["critic.optim.lr=2e-2", "critic.optim.clip_grad=0.5", "algorithm.gamma=0.9"]
    changes += [f"{ACTOR}.rollout.temperature=0.5", "data.max_response_length=1"]
    job = train(4, *changes, "--allow-change")
    said, rows = job.stdout + job.stderr, metrics(run_dir)[2:]
    assert "on_change has left" not in said
    cosine = [1e-2 * (1 + math.cos(math.pi * step / 4)) / 2 for step in (3, 4)]
    assert [row["actor/lr"] for row in rows] == pytest.approx(cosine)
    assert [row["critic/lr"] for row in rows] == pytest.approx([2e-2] * 2)
    assert [(row["actor/kl_coef"], row["response_length/max"]) for row in rows] == [(0.5, 1)] * 2
    assert (status(run_dir)["check"], status(run_dir)["steps_lost"]) == ("identical", 0)
