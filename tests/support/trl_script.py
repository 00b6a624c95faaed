"""A GRPO script as TRL's users write it, with a bare `train()`: `trl_script.py LAYOUT SETTINGS`.

It runs in a folder that has the model in `model`, and passes `cpu_hooks`'s points.
"""

import json
import os
import sys

from tests.support import trainer_on_cpu, trainer_points

layout = trainer_on_cpu.arguments(sys.argv[1])
settings = json.loads(sys.argv[2])

import datasets  # noqa: E402
import peft  # noqa: E402
import transformers  # noqa: E402
import trl  # noqa: E402

calls = 0


def reward(completions, **_):
    global calls
    calls += 1
    return [each.count("3") + len(each) / (calls + 10) for each in completions]


trainer_points.install()
transformers.set_seed(0)
defaults = {"max_steps": 10, "learning_rate": 0.01, "save_steps": 4, "logging_steps": 1}
defaults |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
defaults |= {"num_generations": 4, "max_completion_length": 4, "bf16": False}
lora = settings.pop("lora", None) and peft.LoraConfig(target_modules="all-linear")
trainer = trl.GRPOTrainer(
    model="model",
    reward_funcs=reward,
    args=trl.GRPOConfig(os.environ["OUT"], **defaults | layout | settings),
    train_dataset=datasets.Dataset.from_list([{"prompt": f"What is {n} + 1 ?"} for n in range(7)]),
    peft_config=lora,
)
trainer.train()
trainer.save_model()
