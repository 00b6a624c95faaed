"""Calls reward functions as TRL does. It has a process of its own, so that a hang can be ended."""

import asyncio
import inspect
import os
import random
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy

from raykeep import RaykeepError, rewards
from raykeep.recipes import user_code
from raykeep.recipes.tasks.problems import Problem

WITH_AN_ANSWER = "exact_match", "math"
BUILT_IN = *WITH_AN_ANSWER, "format"


@dataclass(frozen=True)
class RewardInput:
    problem: Problem
    text: str
    tokens: list[int]


@dataclass(frozen=True)
class Reply:
    values: list[float | None]
    metrics: dict[str, float]
    error: str | None = None


def split_name(name: str) -> tuple[str, str]:
    """Split a reward's name into its module or file, and its function."""
    where, _, function = name.rpartition(":" if ":" in name else ".")
    if not where or name.endswith(".py") or not function.isidentifier():
        raise RaykeepError(
            f"reward.functions: {name!r} must be {', '.join(BUILT_IN)}, FILE.py:FUNCTION or "
            "MODULE:FUNCTION"
        )
    if where.endswith(".py") and not Path(where).expanduser().is_file():
        raise RaykeepError(f"reward.functions: there is no file {where}")
    return where, function


class RewardWorker:
    def __init__(self, answer: str, pattern: str, cwd: str, path: Sequence[str]) -> None:
        os.chdir(cwd)
        sys.path += [each for each in (cwd, *path) if each not in sys.path]
        self._answer = answer
        self._pattern = pattern
        self._functions: dict[str, Callable[..., Any]] = {}
        self._loop = asyncio.new_event_loop()

    def load(self, names: Sequence[str]) -> str | None:
        """Import the functions, and return what went wrong, if anything did."""
        for name in names:
            try:
                self._functions[name] = (
                    self._built_in(name) if name in BUILT_IN else _imported(name)
                )
            except Exception as error:
                return f"reward.functions: {name} cannot be loaded: {user_code.described(error)}"
        return None

    def _built_in(self, name: str) -> Callable[..., Any]:
        def with_an_answer(completions: list[Any], **columns: Any) -> Any:
            return getattr(rewards, name)(completions, columns[self._answer])

        def has_the_format(completions: list[Any]) -> list[bool]:
            texts = (each if isinstance(each, str) else each[0]["content"] for each in completions)
            return [bool(re.fullmatch(self._pattern, text.strip(), re.S)) for text in texts]

        return with_an_answer if name in WITH_AN_ANSWER else has_the_format

    def call(self, name: str, attempts: Sequence[RewardInput], step: int, steps: int) -> Reply:
        function, metrics = self._functions[name], defaultdict(list)
        random.seed(step)  # so that a resumed run draws the same
        numpy.random.seed(step)
        given = _arguments(function, attempts) | {
            "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
            "log_metric": lambda key, value: metrics[str(key)].append(float(value)),
            "log_extra": lambda column, values: None,
        }
        if self._answer in given:
            given.setdefault("answer", given[self._answer])
        parameters = inspect.signature(function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            given = {key: value for key, value in given.items() if key in parameters}
        try:
            result = function(**given)
            if inspect.isawaitable(result):
                result = self._loop.run_until_complete(result)
            if not hasattr(result, "__len__") or len(result) != len(attempts):
                message = (
                    f"returned {result!r:.60} for {len(attempts)} completions, not one value each"
                )
                return Reply([], {}, message)
            values = [None if each is None else float(each) for each in result]
        except (Exception, SystemExit) as error:
            return Reply([], {}, f"raised {user_code.described(error)}")
        return Reply(values, {key: sum(some) / len(some) for key, some in metrics.items()})


def _arguments(function: Callable[..., Any], attempts: Sequence[RewardInput]) -> dict[str, Any]:
    rows = [each.problem.row for each in attempts]
    names = [key for row in rows for key in row.values]
    # A parameter finds its column in any letter case.
    names += [p for p in inspect.signature(function).parameters if any(r.column(p) for r in rows)]
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(names)} | {
        "prompts": [each.problem.prompt for each in attempts],
        "completion_ids": [each.tokens for each in attempts],
        "completions": [
            each.text
            if isinstance(each.problem.prompt, str)
            else [{"role": "assistant", "content": each.text}]
            for each in attempts
        ],
    }


def _imported(name: str) -> Callable[..., Any]:
    where, attribute = split_name(name)
    return user_code.function_in(user_code.module_for_this_process(where), where, attribute)
