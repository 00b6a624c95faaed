"""Reads GRPO's problems and scores their completions: the built-in sums, or the user's own."""

from collections.abc import Iterator, Sequence
from typing import Any

from raykeep import RaykeepError
from raykeep.recipes.config import RecipeConfig
from raykeep.recipes.engines.samples import Samples
from raykeep.recipes.grpo import arithmetic
from raykeep.recipes.tasks.conventions import RewardInput
from raykeep.recipes.tasks.problems import Problem, Problems
from raykeep.recipes.tasks.reward_worker import WITH_AN_ANSWER
from raykeep.recipes.tasks.rewards import Rewards, Scores
from raykeep.recipes.tasks.row_reader import RowReader
from raykeep.recipes.tasks.rows import Row
from raykeep.recipes.tasks.splits import print_warning, split_problems
from raykeep.recipes.tasks.tables import Warn


def read_problems(config: RecipeConfig, warn: Warn = print_warning) -> tuple[Problems, Problems]:
    """Return the training and the held-out problems."""
    data, count = config.data, config.task.held_out
    if data.path is None:
        train, held_out = arithmetic.split(config.task.largest, count, config.seed, data.answer)
        return Problems.of(train), Problems.of(held_out)
    needs_answer = not set(WITH_AN_ANSWER).isdisjoint(config.reward.functions)

    def convert(rows: Iterator[Row]) -> Problems:
        return RowReader(data, needs_answer=needs_answer).problems(rows, warn)

    return split_problems(config, data.path, data.prompt, convert, warn)


class Scorer:
    """Scores samples with `reward.functions`, or with the reward of the built-in sums."""

    def __init__(self, config: RecipeConfig) -> None:
        if config.data.path is not None and not config.reward.functions:
            raise RaykeepError("a Scorer needs reward.functions, such as [exact_match] or [math]")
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
        attempts = map(
            RewardInput, problems, samples.texts, samples.completions(), samples.finished
        )
        scores = self._rewards.score(list(attempts), step)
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
