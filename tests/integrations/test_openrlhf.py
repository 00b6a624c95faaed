"""Real OpenRLHF on two CPU ranks, compared with the same command run by itself."""

import importlib.util
import sys

import pytest

from tests.support.cpu_job import passes
from tests.support.openrlhf_job import MAIN, environment, flags, weights, write_task
from tests.support.runs import Job, incidents, kill_actor, metrics, run_python, status

pytestmark = [
    *(pytest.mark.openrlhf, pytest.mark.timeout(900)),
    pytest.mark.skipif(not importlib.util.find_spec("openrlhf"), reason="needs OpenRLHF"),
]
PPO = """
    --algo.advantage.estimator gae --reward.remote_url= --critic.freezing_steps 0
    --critic.save_value_network --algo.kl.init_coef 0.1 --algo.kl.target 0.01 --algo.kl.horizon 50
    --train.colocate_all --vllm.enable_sleep --ds.enable_sleep --vllm.num_engines 2
    --ref.num_gpus_per_node 2 --critic.num_gpus_per_node 2 --reward.num_gpus_per_node 2
    --train.enable_ema --train.ema_beta 0.5 --ckpt.save_steps 2 --ckpt.save_hf --ckpt.max_num 1
"""
GRPO = """
    --ds.lora.rank 2 --ds.zero_stage 2 --algo.dynamic_filtering_enable --train.num_episodes 2
    --eval.steps 2 --eval.n_samples_per_prompt 2 --logger.tensorboard_dir board --logger.wandb.key k
"""


def plain_run(folder, words):
    (plain := folder / "plain").mkdir()
    run_python(plain, *MAIN, *words, env=environment(plain), cwd=plain)
    return plain


def launched(folder, *command, options=(), **points):
    launch = "-m", "raykeep", "launch", "--dir", folder / "run", *options, "--"
    return Job(folder, *launch, *command, env=environment(folder, **points), cwd=folder)


def updates(folder, role="policy"):
    return passes(folder / "marks", f"{role}-update")


def held(job, folder, point):
    """Wait until the job is at that point, and return the file that holds it there."""
    job.until((path := folder / "marks" / f"held-{point}").exists, point)
    return path


@pytest.mark.trainer
def test_it_ends_with_its_plain_runs_weights_through_a_ranks_deaths(tmp_path, run_dir):
    words = flags(write_task(tmp_path, rows=8))
    plain = plain_run(tmp_path, words)
    with launched(tmp_path, sys.executable, *MAIN, *words, kill=["policy-update:4"]) as job:
        job.finish()
    assert weights(tmp_path / "out") == weights(plain / "out") != weights(tmp_path / "model")
    assert (updates(plain), updates(tmp_path)) == (4, 6)
    assert incidents(run_dir, "actor", "outcome", "steps_lost") == [("policy/1", "recovered", 0)]
    assert [row["rollout/num_samples"] for row in metrics(run_dir)] == [16, 16]
    assert (status(run_dir)["state"], status(run_dir)["step"]) == ("finished", 2)


def test_colocated_ppo_keeps_the_order_on_its_gpus(tmp_path, run_dir):
    task = write_task(tmp_path, rows=16)
    words = flags(task, f"{PPO} --reward.model_name_or_path {task}/model")
    plain, marks = plain_run(tmp_path, words), tmp_path / "marks"
    kill = "critic-update:4", "checkpoint:1", "engine-generate:40", "driver:3"
    hold = "engine-generate:18", "policy-update:1"
    with launched(tmp_path, sys.executable, *MAIN, *words, kill=kill, hold=hold) as job:
        generating = held(job, tmp_path, "engine-generate:18")
        kill_actor(run_dir, "reference/0")
        generating.unlink()
        training = held(job, tmp_path, "policy-update:1")
        kill_actor(run_dir, "engine_1")
        job.until(lambda: incidents(run_dir, "outcome")[-1] == "recovered", "the new process")
        assert passes(marks, "engine-start") == 2  # vLLM waits until the ranks are idle
        training.unlink()
        job.finish()
    for name in ("out", "out_critic", "out/checkpoints/global_step2_hf"):
        assert weights(tmp_path / name) == weights(plain / name)
    assert passes(marks, "crowded") == 0
    assert incidents(run_dir, "outcome", "steps_lost") == [("recovered", 0)] * 6
    assert updates(tmp_path) == updates(plain) + 2
    assert updates(tmp_path, "critic") == updates(plain, "critic") + 4
    for role in ("_actor", "_critic"):
        ours, theirs = (each / "out/checkpoints" / role for each in (tmp_path, plain))
        assert {*map(str, (p.relative_to(ours) for p in ours.rglob("*")))} == {
            str(p.relative_to(theirs)) for p in theirs.rglob("*")
        }
