"""GRPO on conversations in which the model may call a tool before it answers.

Each turn is a sample, whose prompt is the conversation so far. So only what the model wrote is
trained on, in the very tokens that it drew, and every turn gets its conversation's advantage.
"""

import re
from dataclasses import dataclass
from typing import Any

import torch

from raykeep import recipes, rewards

Chat = list[dict[str, Any]]
SHOWN = [
    ("user", "What is 31 + 7?"),
    ("assistant", "add(31, 7)"),
    ("tool", "38"),
    ("assistant", "38"),
]


@dataclass(frozen=True)
class Config(recipes.RecipeConfig):
    turns: int = 2


def calculator(reply: str) -> str | None:
    """Return the result of the reply's call, if it makes one."""
    call = re.search(r"add\((\d{1,9}), *(\d{1,9})\)", reply)
    return str(int(call[1]) + int(call[2])) if call else None


def converse(
    rollout: recipes.Rollouts, chats: list[Chat], turns: int
) -> tuple[recipes.Samples, list[int]]:
    """Extend the chats. Return every turn's sample, and the index of the chat that it is from."""
    parts, owners, going = [], [], list(range(len(chats)))
    while going and len(parts) < turns:
        parts.append(rollout.generate([chats[n] for n in going]))
        owners += going
        for n, reply in zip(going, parts[-1].texts, strict=True):
            chats[n].append({"role": "assistant", "content": reply})
            if len(parts) < turns and (result := calculator(reply)):
                chats[n].append({"role": "tool", "content": result})
        going = [n for n in going if chats[n][-1]["role"] == "tool"]
    return recipes.Samples.joined(parts), owners


def train(config: Config) -> None:
    problems, _ = recipes.read_problems(config)
    pretrained, sampling = recipes.Pretrained.find(config.model), config.sampling
    with recipes.start_run(config, pretrained, problems) as run:
        learner, rollout = recipes.Learner(config, pretrained), recipes.Rollouts(config, pretrained)
        sampler = run.keep("prompts", recipes.PromptSampler(problems, config.seed))
        for step in recipes.training_steps(run, config, learner, rollout):
            drawn = sampler.next_batch(sampling.prompts)
            batch = [each for each in drawn for _ in range(sampling.group_size)]
            chats = [
                [{"role": role, "content": text} for role, text in [*SHOWN, ("user", each.prompt)]]
                for each in batch
            ]
            samples, owners = converse(rollout, chats, config.turns)
            answers = [each.row.get(config.data.answer) for each in batch]
            scores = torch.tensor(rewards.exact_match(chats, answers))
            advantages = recipes.group_advantages(scores, sampling.group_size)
            rollout.release_gpus()
            rate = recipes.learning_rate(config.training, step, config.steps)
            stats = learner.train(samples, advantages[owners], rate)
            rollout.load_weights(learner.publish())
            run.log(reward=scores.mean(), turns=len(samples) / len(batch), **stats)
        rollout.release_gpus()
        learner.save_model(run.path)
