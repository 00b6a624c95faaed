"""The run's problems and their rewards: the built-in sums, or the user's own."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from raykeep import RaykeepError
from raykeep.recipes.grpo import arithmetic
from raykeep.recipes.grpo.config import Config
from raykeep.recipes.grpo.samples import Samples
from raykeep.recipes.grpo.workers import Rollouts
from raykeep.recipes.tasks.problems import Problem, hold_out, problem_of
from raykeep.recipes.tasks.reward_worker import WITH_AN_ANSWER, Attempt
from raykeep.recipes.tasks.rewards import Rewards, Scores
from raykeep.recipes.tasks.tables import read_rows

_ROWS_NAMED = 5


def read_problems(config: Config) -> tuple[list[Problem], list[Problem]]:
    """Those to train on, and those held out."""
    data, count = config.data, config.task.held_out
    if data.path is None:
        return arithmetic.split(config.task.largest, count, config.seed, data.answer)
    needs_answer = not set(WITH_AN_ANSWER).isdisjoint(config.reward.functions)

    def read(source: str, split: str) -> list[Problem]:
        rows = read_rows(source, data.prompt, data.subset, split)
        return [
            problem_of(row, data.prompt, data.answer, needs_answer=needs_answer) for row in rows
        ]

    return divided(config, data.path, read)


def divided(
    config: Config, source: str, read: Callable[[str, str], list[Problem]]
) -> tuple[list[Problem], list[Problem]]:
    """`read` takes a source and a split."""
    data, count = config.data, config.task.held_out
    problems = read(source, data.split)
    if data.eval_path is None and data.eval_split is None:
        return hold_out(problems, count, config.seed)
    others = read(data.eval_path or source, data.eval_split or data.split)
    if len(others) > count:
        note(f"scoring the first {count} of {len(others)} held-out rows (task.held_out)")
    return problems, others[:count]


def note(text: str) -> None:
    print(text, file=sys.stderr)


def fitting(
    problems: Sequence[Problem], rollout: Rollouts, *, may_be_none: bool = False
) -> list[Problem]:
    """Without those whose prompts are too long, which it reports."""
    lengths, limit = rollout.measure(problems)
    long = [each.row.where for each, n in zip(problems, lengths, strict=True) if n > limit]
    text = (
        f"{len(long)} of {len(problems)} prompts have more than {limit} tokens "
        f"(data.max_prompt_tokens, or the model's context): {'; '.join(long[:_ROWS_NAMED])}"
        + "; ..."
        * (len(long) > _ROWS_NAMED)
    )
    if len(long) == len(problems) and not may_be_none:
        raise RaykeepError(text)
    if long:
        note(f"warning: left out {text}")
    return [each for each, n in zip(problems, lengths, strict=True) if n <= limit]


class Judge:
    def __init__(self, config: Config) -> None:
        self._answer = config.data.answer
        self._rewards = None
        if config.reward.functions:
            self._rewards = Rewards(config.reward, config.data.answer, config.steps)

    def start(self) -> None:
        if self._rewards is not None:
            self._rewards.start()

    def score(self, problems: Sequence[Problem], samples: Samples, step: int) -> Scores:
        if self._rewards is None:
            answers = (int(each.row.get(self._answer)) for each in problems)
            return Scores(list(map(arithmetic.reward, answers, samples.texts, samples.finished)))
        scores = self._rewards.score(
            list(map(Attempt, problems, samples.texts, samples.completions())), step
        )
        scores.metrics["reward_errors"] = len(scores.errors)
        return scores


def described(
    problems: Sequence[Problem], samples: Samples, scores: Scores
) -> Iterator[dict[str, Any]]:
    for n, (problem, text) in enumerate(zip(problems, samples.texts, strict=True)):
        row = {"row": problem.row.where, "prompt": problem.prompt, "completion": text}
        yield (
            row
            | {"reward": scores.totals[n]}
            | ({"error": scores.errors[n]} if n in scores.errors else {})
        )
