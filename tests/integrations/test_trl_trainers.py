"""TRL's other trainers and GRPO's further options at the level Steps, in one process."""

import asyncio
import random

import datasets
import pytest
import torch
import transformers
import trl

from raykeep.store import launching
from raykeep.store.warnings import read_warnings
from tests.support.launched_here import Here, Steps
from tests.support.tiny_model import write_tiny_model

pytestmark = pytest.mark.transformers
SUMS = [f"What is {a} + {b} ?" for a in range(4) for b in range(4)]


def rows(**columns):
    return datasets.Dataset.from_list([{k: f(s) for k, f in columns.items()} for s in SUMS])


def sft(model, common):
    args = trl.SFTConfig(**common | {"bf16": True}, neftune_noise_alpha=5, max_length=16)
    return trl.SFTTrainer(model, args, train_dataset=rows(text=str))


def sft_on_a_stream(model, common):
    stream = rows(text=str).to_iterable_dataset(2).shuffle(seed=0, buffer_size=4)
    return trl.SFTTrainer(model, trl.SFTConfig(**common, max_length=16), train_dataset=stream)


def dpo(model, common):
    pairs = rows(prompt=str, chosen=lambda _: " 3", rejected=lambda _: " 4")
    return trl.DPOTrainer(model, args=trl.DPOConfig(**common), train_dataset=pairs)


def online(common):
    return common | {"num_generations": 2, "max_completion_length": 4}


class Noisy:
    __name__ = "noisy"

    def __init__(self):
        self.dice = random.Random(0)

    def __call__(self, completions, **_):
        return [self.dice.random() for _ in completions]


async def threes(completions, **_):
    await asyncio.sleep(0)
    return [float(each.count("3")) for each in completions]


def rloo(model, common):
    args = trl.RLOOConfig(**online(common))
    return trl.RLOOTrainer(model, Noisy(), args, train_dataset=rows(prompt=str))


def grpo_with_evaluation_and_an_async_reward(model, common):
    every = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 2}
    args = trl.GRPOConfig(**online(common), **every, num_iterations=3)
    sets = {"train_dataset": rows(prompt=str), "eval_dataset": rows(prompt=str).take(2)}
    return trl.GRPOTrainer(model, [threes, Noisy()], args, **sets)


def grpo_on_a_stream(model, common):
    stream = rows(prompt=str).to_iterable_dataset()
    args = trl.GRPOConfig(**online(common), num_iterations=2)
    return trl.GRPOTrainer(model, Noisy(), args, train_dataset=stream)


@pytest.mark.parametrize(
    "make",
    [sft, sft_on_a_stream, dpo, rloo, grpo_with_evaluation_and_an_async_reward, grpo_on_a_stream],
)
def test_it_ends_with_its_plain_runs_weights(tmp_path, make):
    model = str(write_tiny_model(tmp_path / "model"))

    def build():
        transformers.set_seed(0)
        common = {"output_dir": str(tmp_path / "out"), "use_cpu": True, "bf16": False}
        common |= {"max_steps": 9, "learning_rate": 0.01, "report_to": [], "disable_tqdm": True}
        common |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        return make(model, common)

    (calm := build()).train()
    with Here(tmp_path / "run") as here:
        kept = here.through(build, steps := Steps(("step", 2), ("step", 5), ("step", 8)))
    torch.testing.assert_close(kept.model.state_dict(), calm.model.state_dict(), rtol=0, atol=0)
    assert len(steps.made) == 12
    assert launching.read_level(here.folder).name == "Steps"
    assert read_warnings(here.folder) == []
