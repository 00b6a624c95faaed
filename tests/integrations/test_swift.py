"""ms-swift's real GRPO under `raykeep launch`, on two ranks, beside its plain run."""

import json

import pytest

from tests.support.runs import ROOT, incidents, status
from tests.support.trainer_job import TrainerJob, free_port

pytestmark = [pytest.mark.swift, pytest.mark.timeout(1200)]
COMMAND = f"""
    exec swift rlhf --rlhf_type grpo --model model --model_type llama --template default
    --check_model false --dataset data.jsonl --tuner_type full --torch_dtype float32 --use_cpu true
    --ddp_backend gloo --external_plugins {ROOT}/tests/support/swift_plugin.py --reward_funcs threes
    --max_steps 10 --save_steps 4 --logging_steps 1 --learning_rate 1e-2 --num_generations 4
    --per_device_train_batch_size 2 --gradient_accumulation_steps 2 --max_completion_length 4
    --num_iterations 2 --dynamic_sample true --output_dir $OUT
"""


def test_every_fault_costs_at_most_its_step(tmp_path):
    rows = ({"messages": [{"role": "user", "content": f"What is {n} + 1 ?"}]} for n in range(7))
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    variables = {"NPROC_PER_NODE": "2", "MASTER_PORT": str(free_port())}
    variables["MODELSCOPE_CACHE"] = str(tmp_path / "cache")
    job = TrainerJob(tmp_path, ["bash", "-c", " ".join(COMMAND.split())], **variables)
    job.plain()
    job.through_every_fault(last_fault="own-save:4")  # which is that of step 10
    job.assert_the_same_weights("v0-*/checkpoint-10/*.safetensors")
    assert len([*(tmp_path / "out").glob("v*")]) == 1
    assert job.updates == 15
    assert incidents(job.run_dir, "cause", "steps_lost") == [("killed", 0)] * 5
    assert status(job.run_dir)["warnings"] == []
