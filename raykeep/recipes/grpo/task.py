"""Reads GRPO's problems and scores their completions: the built-in sums, or the user's own."""

from collections.abc import Iterator, Sequence
from typing import Any

from raykeep.recipes.engines.samples import Samples
from raykeep.recipes.grpo import arithmetic
from raykeep.recipes.grpo.config import GrpoConfig
from raykeep.recipes.tasks.problems import Problem, problem_of
from raykeep.recipes.tasks.reward_worker import WITH_AN_ANSWER, RewardInput
from raykeep.recipes.tasks.rewards import Rewards, Scores
from raykeep.recipes.tasks.splits import split_problems
from raykeep.recipes.tasks.tables import read_rows


def read_problems(config: GrpoConfig) -> tuple[list[Problem], list[Problem]]:
    """Return the training and the held-out problems."""
    data, count = config.data, config.task.held_out
    if data.path is None:
        return arithmetic.split(config.task.largest, count, config.seed, data.answer)
    needs_answer = not set(WITH_AN_ANSWER).isdisjoint(config.reward.functions)

    def read(source: str, split: str) -> list[Problem]:
        rows = read_rows(source, data.prompt, data.subset, split)
        return [
            problem_of(row, data.prompt, data.answer, needs_answer=needs_answer) for row in rows
        ]

    return split_problems(config, data.path, read)


class Scorer:
    def __init__(self, config: GrpoConfig) -> None:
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
            list(map(RewardInput, problems, samples.texts, samples.completions())), step
        )
        scores.metrics["reward_errors"] = len(scores.errors)
        return scores


def sample_rows(
    problems: Sequence[Problem], samples: Samples, scores: Scores
) -> Iterator[dict[str, Any]]:
    """Yield a row of `samples.jsonl` for each completion."""
    for n, (problem, text) in enumerate(zip(problems, samples.texts, strict=True)):
        row = {"row": problem.row.where, "prompt": problem.prompt, "completion": text}
        yield (
            row
            | {"reward": scores.totals[n]}
            | ({"error": scores.errors[n]} if n in scores.errors else {})
        )
