"""The command line and the environment of a small verl job on two gloo ranks."""

import os

import pyarrow
import pyarrow.parquet

from tests.support.runs import ROOT
from tests.support.tiny_model import write_tiny_model

ACTOR = "actor_rollout_ref"
PLAIN = "-m", "verl.trainer.main_ppo"
PPO = (
    *("algorithm.adv_estimator=gae", "algorithm.use_kl_in_reward=True"),
    *("algorithm.kl_ctrl.type=adaptive", "algorithm.kl_ctrl.horizon=20"),
)


def write_task(folder, rows=17, heads=2):
    """A tiny random model, and sums in verl's format. An epoch is four steps."""
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    write_tiny_model(folder / "model", heads=heads, template=template)
    sums = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": f"What is {n // 7 % 7} + {n % 7} ?"}],
            "reward_model": {"style": "rule", "ground_truth": str(n // 7 + n % 7)},
            "extra_info": {"index": n},
        }
        for n in range(rows)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(sums), folder / "sums.parquet")
    return folder


def environment(faults, *plugins):
    """`plugins` are further modules in `tests/support`."""
    return {
        "FAULTS": str(faults.folder),
        "PYTHONPATH": ":".join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONWARNINGS": "ignore",
        "VERL_USE_EXTERNAL_MODULES": ",".join(f"tests.support.{n}" for n in ("verl_cpu", *plugins)),
        "VERL_PLATFORM": "cpu",
        "VERL_ENGINE_DEVICE": "cuda",
        "TORCHDYNAMO_DISABLE": "1",
        "OMP_NUM_THREADS": "1",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }


def overrides(task, *, steps, strategy="fsdp2", v1=False, model=None):
    model = model or task / "model"
    on_cpus = {"attn_implementation": "eager"}
    settings = {
        "algorithm.adv_estimator": "grpo",
        **dict.fromkeys(["data.train_files", "data.val_files"], task / "sums.parquet"),
        "data.train_batch_size": 4,
        "data.max_prompt_length": 48,
        "data.max_response_length": 4,
        "data.dataloader_num_workers": 0,
        "data.seed": 1,
        "data.filter_overlong_prompts": False,
        f"{ACTOR}.actor.optim.lr": 3e-3,
        f"{ACTOR}.actor.use_kl_loss": True,
        f"{ACTOR}.actor.use_torch_compile": False,
        f"{ACTOR}.ref.strategy": strategy,
        f"{ACTOR}.ref.log_prob_micro_batch_size_per_gpu": 4,
        f"{ACTOR}.rollout.log_prob_micro_batch_size_per_gpu": 4,
        f"{ACTOR}.rollout.name": "transformers",
        f"{ACTOR}.rollout.n": 4,
        f"{ACTOR}.rollout.full_determinism": True,
        f"{ACTOR}.rollout.tensor_model_parallel_size": 2,
        f"{ACTOR}.rollout.agent.num_workers": 1,
        "critic.optim.lr": 3e-3,
        "critic.forward_micro_batch_size_per_gpu": 4,
        "critic.fsdp.full_determinism": True,  # which seeds its new head
        "reward.num_workers": 1,
        "reward.custom_reward_function.path": "pkg://tests.support.verl_cpu",
        "reward.custom_reward_function.name": "score",
        "trainer.device": "cpu",
        "trainer.n_gpus_per_node": 2,
        "trainer.logger": "[console]",
        "trainer.val_before_train": False,
        "trainer.total_training_steps": steps,
        "trainer.use_v1": v1,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
        "ray_kwargs.ray_init.num_cpus": 12,
        "+ray_kwargs.ray_init.resources.NPU": 2,
        "+ray_kwargs.ray_init.object_store_memory": 1_500_000_000,
        "+ray_kwargs.ray_init.include_dashboard": False,
    }
    for role, its_model in [(f"{ACTOR}.actor", f"{ACTOR}.model"), ("critic", "critic.model")]:
        settings |= {
            f"{role}.strategy": strategy,
            f"{role}.ppo_mini_batch_size": 4,
            f"{role}.ppo_micro_batch_size_per_gpu": 4,
            f"{its_model}.path": model,
            f"{its_model}.use_remove_padding": False,
            f"{its_model}.enable_gradient_checkpointing": False,
            **{f"+{its_model}.override_config.{key}": value for key, value in on_cpus.items()},
        }
    return [f"{key}={value}" for key, value in settings.items()]


def pushes(faults, name="pushes"):
    """The step and the checksum of each set of weights that the server has been given."""
    path = faults.folder / name
    lines = map(str.split, path.read_text().splitlines() if path.exists() else [])
    return [(int(step), checksum) for step, checksum in lines]


def prompts(faults):
    """The prompts of each step, in no order."""
    return sorted({*(faults.folder / "prompts").read_text().splitlines()})


def broken_rules(faults):
    """What the job has done that a real GPU or engine would not have let it."""
    path = faults.folder / "broken"
    return path.read_text().splitlines() if path.exists() else []
