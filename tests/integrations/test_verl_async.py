"""verl's asynchronous modes train on each prompt once, through every kind of death."""

import importlib.util
import json
from collections import Counter

import pytest

from tests.support.runs import Job, incidents, metrics, status
from tests.support.verl_job import ACTOR, broken_rules, environment, overrides, pushes, write_task

pytestmark = [
    *(pytest.mark.trainer, pytest.mark.verl, pytest.mark.timeout(900)),
    pytest.mark.skipif(not importlib.util.find_spec("verl"), reason="needs verl"),
]
BATCH = GROUP = 4
SEPARATE = (
    *("trainer.v1.trainer_mode=separate_async", "trainer.v1.separate_async.parameter_sync_step=2"),
    *(f"{ACTOR}.rollout.nnodes=1", f"{ACTOR}.rollout.n_gpus_per_node=2"),
    *(f"{ACTOR}.rollout.checkpoint_engine.backend=gloo", f"{ACTOR}.actor.ppo_mini_batch_size=2"),
    *("++ray_kwargs.ray_init.resources.NPU=4", "ray_kwargs.ray_init.num_cpus=20"),
)


def started(folder, faults, steps, *more, strategy="fsdp"):
    words = overrides(write_task(folder, rows=80), steps=steps, strategy=strategy, v1=True)
    words += ["data.shuffle=False", f"{ACTOR}.rollout.full_determinism=False", *more]
    env = environment(faults, "verl_repeat", "verl_ledger", "verl_gloo") | {"TOKEN_SECONDS": "0.05"}
    command = "-m", "raykeep", "verl", "--dir", folder / "run", *words
    return Job(folder, *command, env=env, cwd=folder)


def assert_each_prompt_was_trained_on_once(faults, steps):
    """An update that was done again after a driver's death takes the place of its first try."""
    lines = map(json.loads, (faults.folder / "ledger").read_text().splitlines())
    last = {(kind, step, update): rows for kind, step, update, rows in lines}
    trained = Counter(row for key, rows in last.items() if key[0] == "trained" for row in rows)
    assert (len(trained), set(trained.values())) == (steps * BATCH, {GROUP})
    assert sorted([*trained, *last["waiting", steps, 0]]) == list(range((steps + 1) * BATCH))


def test_colocate_async(tmp_path, run_dir, faults):
    faults.of(1).arm("train-2")
    faults.aim("generate-since-2", run_dir, "policy/0")
    faults.arm("generate-since-3")
    faults.of(0).aim("train-5", run_dir, "server_0")
    faults.aim("generate-since-5", run_dir, "agent_loop_worker_0")
    faults.aim("generate-since-6", run_dir, "reward_loop_worker_0")
    faults.arm("commit-8")
    with started(tmp_path, faults, 9, "trainer.v1.trainer_mode=colocate_async") as job:
        job.finish()
    assert (broken_rules(faults), faults.armed()) == ([], [])
    victims = "policy/1", "policy/0", "server_0", "server_0"
    victims += "agent_loop_worker_0", "reward_loop_worker_0", "driver"
    assert sorted(incidents(run_dir, "actor", "outcome", "steps_lost")) == [
        (each, "recovered", 0) for each in sorted(victims)
    ]
    assert (status(run_dir)["launch"], len(metrics(run_dir))) == (2, 9)
    assert_each_prompt_was_trained_on_once(faults, 9)


def test_separate_async(tmp_path, run_dir, faults):
    """Server 0 shares the ranks' GPUs, and server 1 has its own."""
    faults.of(1).arm("train-4")  # the second update of step 2, for which the old policy is kept
    faults.of("server_1").arm("generate-since-2")
    faults.of(0).arm("send-4")
    faults.of("receiver-1").arm("receive-5")
    faults.of("server_1").aim("generate-since-5", run_dir, "agent_loop_worker_0")
    faults.of("server_1").arm("load-7")
    faults.arm("commit-8")
    with started(tmp_path, faults, 9, *SEPARATE, "trainer.test_freq=6") as job:
        job.finish()
    assert (broken_rules(faults), faults.armed()) == ([], [])
    victims = "policy/1", "server_1", "policy/0", "receiver_1_1"
    victims += "agent_loop_worker_0", "server_1", "driver"
    assert sorted(incidents(run_dir, "actor", "outcome", "steps_lost")) == [
        (each, "recovered", 0) for each in sorted(victims)
    ]
    assert (status(run_dir)["launch"], len(metrics(run_dir))) == (2, 9)
    assert {step for step, _ in pushes(faults)} == set(range(10))
    assert_each_prompt_was_trained_on_once(faults, 9)
