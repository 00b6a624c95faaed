"""verl's own vLLM server, on the CPU build. It starts with random weights, as verl has it do."""

import importlib.metadata
import importlib.util

import psutil
import pytest

from tests.support.faults import wait_for
from tests.support.runs import Job, actor_status, incidents, kill_actor, metrics, status, survivors
from tests.support.verl_job import ACTOR, environment, overrides, pushes, write_task

pytestmark = [
    *(pytest.mark.trainer, pytest.mark.verl, pytest.mark.vllm, pytest.mark.timeout(1800)),
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["verl", "vllm"])), reason="needs both"
    ),
]
SERVER, STEPS = "vllm_server_0_0", 12
ROLLOUT = (
    *("name=vllm", "tensor_model_parallel_size=1", "max_model_len=128", "enforce_eager=True"),
    *("free_cache_engine=False", "enable_sleep_mode=False", "full_determinism=False"),
    *("calculate_log_probs=True", "checkpoint_engine.update_weights_bucket_megabytes=8"),
    *("gpu_memory_utilization=0.1", "dtype=float32"),
)
ON_A_CPU = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
TOLERANCE = 0.005  # of the mean difference in a token's probability; the policy is in bfloat16


def test_each_rollout_has_the_current_weights_through_every_death(tmp_path, run_dir, faults):
    def engine():
        actor = psutil.Process(actor_status(run_dir, SERVER)["pid"])
        return [p for p in actor.children(recursive=True) if p.name().startswith("VLLM::")]

    def after_two_steps():
        due = status(run_dir)["step"] + 2
        job.until(lambda: status(run_dir)["step"] >= due, f"step {due}")

    # verl asks for the version of "vllm", and the CPU build has another name.
    (alias := tmp_path / "site/vllm-0.dist-info").mkdir(parents=True)
    version = importlib.metadata.version("vllm-cpu")
    (alias / "METADATA").write_text(f"Name: vllm\nVersion: {version}+cpu\n")
    env = environment(faults) | ON_A_CPU
    env["PYTHONPATH"] += f":{alias.parent}"
    env["VERL_USE_EXTERNAL_MODULES"] += ",tests.support.verl_vllm"
    words = overrides(write_task(tmp_path / "task", rows=64, heads=1), steps=STEPS)
    words += [f"++{ACTOR}.rollout.{each}" for each in ROLLOUT]
    words += ["trainer.n_gpus_per_node=1"]
    command = "-m", "raykeep", "verl", "--dir", run_dir, *words
    with Job(tmp_path, *command, env=env, cwd=tmp_path) as job:
        after_two_steps()
        first = engine()
        kill_actor(run_dir, SERVER)
        wait_for(lambda: not survivors(first), "the engine to follow its actor", timeout=20)
        after_two_steps()
        engine()[0].kill()
        after_two_steps()
        kill_actor(run_dir, "policy/0")
        job.finish()
    assert incidents(run_dir, "actor", "outcome", "steps_lost") == [
        (name, "recovered", 0) for name in (SERVER, SERVER, "policy/0")
    ]
    assert (status(run_dir)["launch"], incidents(run_dir, "check")[2]) == (1, "identical")
    sent = dict(pushes(faults))
    assert len(set(sent.values())) == len(set(pushes(faults))) == STEPS + 1
    assert sorted(set(pushes(faults, "served"))) == [(step, sent[step]) for step in range(STEPS)]
    differences = [row["training/rollout_probs_diff_mean"] for row in metrics(run_dir)]
    assert len(differences) == STEPS
    assert max(differences) < TOLERANCE, differences
