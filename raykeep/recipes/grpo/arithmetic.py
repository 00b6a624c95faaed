"""Provides the built-in task: add two small numbers and say little else."""

import random
import re

from raykeep.recipes.tasks.problems import Problem
from raykeep.recipes.tasks.rows import Row


def split(
    largest: int, held_out: int, seed: int, answer: str = "answer"
) -> tuple[list[Problem], list[Problem]]:
    """Return problems to train on, and `held_out` others that training sees in neither order."""
    pairs = [(a, b) for a in range(largest + 1) for b in range(a + 1)]
    random.Random(seed).shuffle(pairs)
    train: list[Problem] = []
    test: list[Problem] = []
    for a, b in pairs:
        both = [
            Problem(f"What is {x} + {y}?", Row(f"the sum {x} + {y}", {answer: str(x + y)}))
            for x, y in sorted({(a, b), (b, a)})
        ]
        (test if len(test) < held_out else train).extend(both)
    return train, test[:held_out]


def reward(answer: int, completion: str, finished: bool) -> float:
    """Give 0.5 for ending on the right number, and 1 for then stopping within the limit."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", completion)
    if not numbers or float(numbers[-1]) != answer:
        return 0.0
    return 1.0 if finished else 0.5
