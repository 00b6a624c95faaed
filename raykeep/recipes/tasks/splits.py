"""Divides a data source into the problems to train on and those that are held out."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator

import numpy

from raykeep import RaykeepError
from raykeep.recipes.config import RecipeConfig
from raykeep.recipes.tasks.problems import Problem, Problems
from raykeep.recipes.tasks.rows import Row
from raykeep.recipes.tasks.tables import Warn, read_rows
from raykeep.redaction.hiding import redact


def print_warning(text: str) -> None:
    print(f"warning: {redact(text)}", file=sys.stderr)


def split_problems(
    config: RecipeConfig,
    sources: str | list[str],
    column: str,
    convert: Callable[[Iterator[Row]], Iterable[Problem]],
    warn: Warn,
) -> tuple[Problems, Problems]:
    """Return the training problems, and the held-out ones, of which no two have one prompt."""
    data, count = config.data, config.task.held_out

    def read(where: str | list[str], split: str) -> Problems:
        return Problems.of(convert(read_rows(where, column, data, split, warn)))

    problems = read(sources, data.split)
    if data.eval_path is None and data.eval_split is None:
        prompts = problems.distinct()
        chosen = random.Random(config.seed).sample(
            range(len(prompts)), min(count, len(prompts) // 5)
        )
        held_out = prompts[numpy.array(sorted(chosen), int)]
        return problems.unlike(held_out), held_out
    others = read(data.eval_path or sources, data.eval_split or data.split).distinct()
    if len(others) > count:
        text = f"scoring the first {count} of {len(others)} held-out prompts (task.held_out)"
        print(text, file=sys.stderr)
    held_out = others[:count]
    if not (seen := held_out.like(problems)):
        return problems, held_out
    text = f"{len(seen)} of {len(held_out)} held-out prompts"
    example = f"such as that of {seen[0].row.where}"
    if data.train_on_held_out:
        warn(f"{text} are also trained on, {example}")
        return problems, held_out
    text += f" are among the training rows, {example}"
    key = "data.train_on_held_out=true"
    if not (rest := problems.unlike(held_out)):
        raise RaykeepError(f"{text}, and there is no other row. Set {key} to train on them")
    warn(f"{text}; left out those {len(problems) - len(rest)} rows, which {key} keeps")
    return rest, held_out
