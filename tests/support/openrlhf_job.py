"""The command line and the environment of a small OpenRLHF job on two gloo ranks."""

import json
import os
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.support import cpu_job
from tests.support.tiny_model import write_tiny_model

MAIN = "-m", "openrlhf.cli.train_ppo_ray"
_PRELOADED = (
    *("openrlhf.trainer.ray.ppo_actor", "openrlhf.trainer.ray.ppo_critic"),
    *("openrlhf.trainer.ppo_trainer", "transformers.models.llama.modeling_llama"),
)
_REWARD = """def reward_func(queries, prompts, labels):
    share = queries[0].split()[len(prompts[0].split()) :].count("3") / 5
    return {"rewards": share, "scores": share}
"""


def write_task(folder, rows):
    """A tiny random model, sums, and a reward for saying 3."""
    write_tiny_model(folder / "model")
    sums = ({"input": f"What is {n // 7} + {n % 7} ?", "label": "3"} for n in range(rows))
    (folder / "sums.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in sums))
    (folder / "reward.py").write_text(_REWARD)
    return folder


def flags(task, more=""):
    """GRPO with one engine and no reference. Four prompts make a step, of two updates.

    `more` has further flags, of which a later one replaces an earlier one. All output is relative.
    """
    return f"""
        --actor.model_name_or_path {task}/model --reward.remote_url {task}/reward.py
        --data.prompt_dataset {task}/sums.jsonl --data.label_key label --data.max_len 32
        --actor.num_gpus_per_node 2 --vllm.num_engines 1 --ds.zero_stage 3
        --ds.attn_implementation eager --actor.adam.lr 3e-3 --critic.adam.lr 3e-3
        --algo.advantage.estimator group_norm --algo.kl.init_coef 0
        --rollout.batch_size 4 --rollout.n_samples_per_prompt 4 --rollout.max_new_tokens 4
        --rollout.micro_batch_size 2 --train.batch_size 8 --train.micro_batch_size 4
        --ckpt.output_dir out --ckpt.path out/checkpoints {more}
    """.split()


def environment(folder, **points):
    """For a job whose working folder that is. `points` are `kill` and `hold`."""
    ours = {"folders": [cpu_job.ON_CPU / "for_openrlhf"], "plugins": ["cpu_openrlhf"]}
    return cpu_job.environment(folder / "marks", **ours, fork=_PRELOADED, **points) | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HF_DATASETS_CACHE": str(folder / "cache"),
        "WANDB_MODE": "offline",
        "WANDB_API_KEY": "0" * 40,
    }


def weights(folder):
    """The bytes of each tensor in a saved model or adapter."""
    files = [*map(load_file, folder.glob("*.safetensors")), *map(torch.load, folder.glob("*.bin"))]
    found = {name: each for file in files for name, each in file.items()}
    assert found, f"{folder} has no weights"
    return {name: each.flatten().view(torch.uint8).tolist() for name, each in found.items()}
