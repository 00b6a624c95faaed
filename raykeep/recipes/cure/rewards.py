"""Computes CURE's rewards for one task, from which programs pass which tests."""

from collections.abc import Sequence
from statistics import fmean

Passes = Sequence[Sequence[bool]]  # a row for each program, and a column for each test


def of_programs(true: Passes) -> list[float]:
    return [fmean(row) for row in true]


def of_tests(true: Passes, generated: Passes) -> list[float] | None:
    """Reward a test for passing every correct program and failing the wrong ones.

    None if no program is correct, since nothing then says whether a test is right.
    """
    correct = [row for row, known in zip(generated, true, strict=True) if all(known)]
    wrong = [row for row, known in zip(generated, true, strict=True) if not all(known)]
    if not correct:
        return None

    def reward(test: int) -> float:
        is_right = all(row[test] for row in correct)
        if not wrong:
            return 1.0 if is_right else -1.0
        let_through = fmean(row[test] for row in wrong)
        return 1 - let_through if is_right else -let_through

    return [reward(test) for test in range(len(correct[0]))]
