"""Divides a data source into the problems to train on and those that are held out."""

import sys
from collections.abc import Callable

from raykeep.recipes.config import RecipeConfig
from raykeep.recipes.tasks.problems import Problem, hold_out


def split_problems(
    config: RecipeConfig, source: str, read: Callable[[str, str], list[Problem]]
) -> tuple[list[Problem], list[Problem]]:
    """Return the training and the held-out problems. `read` takes a source and a split's name."""
    data, count = config.data, config.task.held_out
    problems = read(source, data.split)
    if data.eval_path is None and data.eval_split is None:
        return hold_out(problems, count, config.seed)
    others = read(data.eval_path or source, data.eval_split or data.split)
    if len(others) > count:
        text = f"scoring the first {count} of {len(others)} held-out rows (task.held_out)"
        print(text, file=sys.stderr)
    return problems, others[:count]
