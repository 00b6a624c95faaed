"""OpenRLHF's staged `save_model` writes what its own does, without the model in memory."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import cpu_job, own_saves


@pytest.mark.openrlhf
def test_each_kind_of_model_is_saved_as_openrlhf_saves_it(tmp_path):
    on_cpus = cpu_job.environment(tmp_path / "marks", folders=[cpu_job.ON_CPU / "for_openrlhf"])
    own_saves.on_two_ranks("tests.integrations.test_openrlhf_saving", tmp_path, **on_cpus)


def compare(folder):
    import torch.distributed as dist
    from openrlhf.models import Actor, get_llm_for_sequence_regression
    from openrlhf.utils.deepspeed import DeepspeedStrategy
    from transformers import AutoTokenizer

    from raykeep.integrations import patching
    from raykeep.integrations.openrlhf import saving

    def strategy_for(stage):
        ds = SimpleNamespace(param_dtype="bf16", zero_stage=stage, tensor_parallel_size=1)
        args = SimpleNamespace(ds=ds, train=SimpleNamespace(), local_rank=-1)
        strategy = DeepspeedStrategy(zero_stage=stage, train_batch_size=2, args=args)
        strategy.setup_distributed()
        return strategy

    def trained(strategy, model):
        adam = {"lr": 1e-2, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.0}
        schedule = {"lr_scheduler": "constant", "lr_warmup_ratio": 0, "scheduler_steps": 4}
        settings = {"optim": "adam", "adam": adam, "min_lr_ratio": 0.1, "max_norm": 1.0}
        return strategy.prepare((model, settings | schedule))[0]

    assert patching.missing(saving.NEEDED) == []
    base, eager, models = str(folder / "base"), {"attn_implementation": "eager"}, {}
    for stage in (2, 3):
        strategy = strategy_for(stage)
        if dist.get_rank() == 0 and stage == 2:
            own_saves.write_model(base)
        dist.barrier()
        critic = get_llm_for_sequence_regression(base, "critic", init_value_head=True, **eager)
        lora = Actor(base, lora_rank=8, target_modules="all-linear", **eager)
        models[f"policy-{stage}"] = strategy, trained(strategy, Actor(base, **eager))
        models[f"critic-{stage}"] = strategy, trained(strategy, critic)
        models[f"lora-{stage}"] = strategy, trained(strategy, lora)
        models[f"ema-{stage}"] = strategy, strategy.prepare(Actor(base, **eager))
    tokenizer, growth = AutoTokenizer.from_pretrained(base), {}
    for way in ("own", "staged"):
        for name, (strategy, model) in models.items():
            (folder / way / name / "ckpt").mkdir(parents=True, exist_ok=True)
            with own_saves.memory_growth() as growth[way, name]:
                strategy.save_model(model, tokenizer, str(folder / way / name))
        saving.stage_saves(own_saves.BUDGET)
    print("growth", dist.get_rank(), growth)
    if dist.get_rank() == 0:
        own_saves.assert_same_files(folder / "staged", folder / "own")
        assert growth["own", "policy-3"][0] > own_saves.WEIGHTS * 2 * 0.8
    assert all(growth["staged", name][0] < own_saves.WEIGHTS * 2 * 0.4 for name in models), growth


if __name__ == "__main__":
    compare(Path(sys.argv[1]))
