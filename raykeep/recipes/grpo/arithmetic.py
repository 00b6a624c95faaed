"""The built-in task: add two small numbers and say little else."""

import random
import re
from dataclasses import dataclass

import torch

from raykeep.recipes.grpo.samples import Samples


@dataclass(frozen=True)
class Problem:
    prompt: str
    answer: int


def split(largest: int, held_out: int, seed: int) -> tuple[list[Problem], list[Problem]]:
    """Problems to train on, and `held_out` others whose sums training sees in neither order."""
    pairs = [(a, b) for a in range(largest + 1) for b in range(a + 1)]
    random.Random(seed).shuffle(pairs)
    train: list[Problem] = []
    test: list[Problem] = []
    for a, b in pairs:
        both = [Problem(f"What is {x} + {y}?", x + y) for x, y in sorted({(a, b), (b, a)})]
        (test if len(test) < held_out else train).extend(both)
    return train, test[:held_out]


def reward(problem: Problem, completion: str, finished: bool) -> float:
    """Half for ending on the right number, and half more for then stopping within the limit."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", completion)
    if not numbers or float(numbers[-1]) != problem.answer:
        return 0.0
    return 1.0 if finished else 0.5


def rewards(problems: list[Problem], samples: Samples) -> torch.Tensor:
    return torch.tensor(list(map(reward, problems, samples.texts, samples.finished)))


class Deck:
    """Deals the problems over and over, in a new order each time through."""

    def __init__(self, problems: list[Problem], seed: int) -> None:
        self._problems = problems
        self._seed = seed
        self._dealt = 0

    def deal(self, count: int) -> list[Problem]:
        hand: list[Problem] = []
        while len(hand) < count:
            epoch, start = divmod(self._dealt + len(hand), len(self._problems))
            order = list(self._problems)
            random.Random(f"{self._seed}/{epoch}").shuffle(order)
            hand += order[start : start + count - len(hand)]
        self._dealt += count
        return hand

    def state_dict(self) -> dict[str, int]:
        return {"dealt": self._dealt}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._dealt = state["dealt"]
