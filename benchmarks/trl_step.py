"""An undisturbed GRPO step beside one of TRL's GRPOTrainer, on the same model, batch and cores.

    python scripts/loopback_only.py python -m benchmarks.trl_step FOLDER [key=value ...]

Both get conf/grpo.yaml's task and settings. TRL saves nothing; raykeep keeps every step.
"""

import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from raykeep.cli.recipe import read_config
from raykeep.recipes.grpo import arithmetic
from raykeep.store.folder import RunFolder
from raykeep.store.mark import finished_steps


def of_raykeep(folder: Path, overrides: list[str]) -> list[float]:
    """When each step ended."""
    command = [sys.executable, "-m", "raykeep.run", "grpo", *overrides, f"run_dir={folder}"]
    ends: list[float] = []
    with subprocess.Popen(command) as job:
        while job.poll() is None:
            ends += [time.monotonic()] * (finished_steps(RunFolder(folder)) - len(ends))
            time.sleep(0.05)
    if job.returncode:
        sys.exit("raykeep's run failed")
    return ends


def trainer_of(folder: Path, overrides: list[str], on_step: Any, **more: Any) -> Any:
    """TRL's trainer for the default job, which calls `on_step` with each step's number."""
    import datasets
    import transformers
    import trl

    config = read_config("grpo", overrides)
    sampling, training = config.sampling, config.training
    problems, _ = arithmetic.split(config.task.largest, config.task.held_out, config.seed)
    system = {"role": "system", "content": config.task.system}
    rows = [
        {"prompt": [system, {"role": "user", "content": p.prompt}], **p.row.values}
        for p in problems
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model)

    def reward(completions: Any, completion_ids: Any, answer: Any, **_: Any) -> list[float]:
        return [
            arithmetic.reward(int(right), said[0]["content"], ids[-1] == tokenizer.eos_token_id)
            for said, ids, right in zip(completions, completion_ids, answer, strict=True)
        ]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            on_step(state.global_step)

    settings = trl.GRPOConfig(
        str(folder),
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        max_steps=config.steps,
        per_device_train_batch_size=sampling.prompts * sampling.group_size,
        num_generations=sampling.group_size,
        max_completion_length=sampling.max_new_tokens,
        temperature=sampling.temperature,
        learning_rate=training.learning_rate,
        lr_scheduler_type="constant",
        loss_type="grpo",
        beta=training.kl_weight,
        logging_strategy="no",
        **{"save_strategy": "no", "disable_tqdm": True} | more,
    )
    table = datasets.Dataset.from_list(rows)
    return trl.GRPOTrainer(config.model, reward, settings, train_dataset=table, callbacks=[Clock()])


def of_trl(folder: Path, overrides: list[str]) -> list[float]:
    ends: list[float] = []
    trainer_of(folder, overrides, lambda _: ends.append(time.monotonic())).train()
    return ends


def main(folder: Path, overrides: list[str]) -> None:
    folder.mkdir(parents=True)
    for name, measure in (("raykeep", of_raykeep), ("TRL", of_trl)):
        steps = [b - a for a, b in pairwise(measure(folder / name, overrides))]
        mean, median = statistics.mean(steps), statistics.median(steps)
        each = " ".join(f"{seconds:.1f}" for seconds in steps)
        print(f"{name}: mean {mean:.2f} s, median {median:.2f} s after the first step ({each})")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
