"""Calls reward functions. It has a process of its own, so that a hang can be ended."""

import asyncio
import faulthandler
import os
import random
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy

from raykeep import RaykeepError, rewards
from raykeep.recipes import user_code
from raykeep.recipes.tasks.conventions import BadResult, RewardFunction, RewardInput

WITH_AN_ANSWER = "exact_match", "math"
BUILT_IN = *WITH_AN_ANSWER, "format"


@dataclass(frozen=True)
class Reply:
    values: list[float | None]
    metrics: dict[str, float]
    error: str | None = None
    traceback: str = ""  # of that error, by which a silent service is told from a bug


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
    def __init__(
        self,
        answer: str,
        pattern: str,
        cwd: str,
        path: Sequence[str],
        completions: str | None = None,
    ) -> None:
        os.chdir(cwd)
        sys.path += [each for each in (cwd, *path) if each not in sys.path]
        self._answer = answer
        self._pattern = pattern
        self._completions = completions
        self._functions: dict[str, RewardFunction] = {}
        self._loop = asyncio.new_event_loop()

    def load(self, names: Sequence[str]) -> str | None:
        """Import the functions, and return what went wrong, if anything did."""
        for name in names:
            try:
                found = self._built_in(name) if name in BUILT_IN else _imported(name)
                self._functions[name] = RewardFunction(found, self._answer, self._completions)
            except (Exception, SystemExit) as error:
                return f"reward.functions: {name} cannot be loaded: {user_code.described(error)}"
        return None

    def _built_in(self, name: str) -> Callable[..., Any]:
        def with_an_answer(completions: list[Any], **columns: Any) -> Any:
            return getattr(rewards, name)(completions, columns[self._answer])

        def has_the_format(completions: list[Any]) -> list[bool]:
            texts = (each if isinstance(each, str) else each[0]["content"] for each in completions)
            return [bool(re.fullmatch(self._pattern, text.strip(), re.S)) for text in texts]

        return with_an_answer if name in WITH_AN_ANSWER else has_the_format

    def watched_call(self, stacks: str, seconds: float, *call: Any) -> Reply:
        """Make a `call`. If it lasts that long, write to the file `stacks` where it is."""
        with open(stacks, "w", buffering=1) as file:

            def write_the_tasks() -> None:
                for each in asyncio.all_tasks():
                    each.print_stack(file=file)

            timer = self._loop.call_later(seconds, write_the_tasks)
            faulthandler.dump_traceback_later(seconds, file=file)  # which needs no GIL
            try:
                return self.call(*call)
            finally:
                faulthandler.cancel_dump_traceback_later()
                timer.cancel()

    def call(self, name: str, attempts: Sequence[RewardInput], step: int, steps: int) -> Reply:
        function, metrics = self._functions[name], defaultdict(list)
        random.seed(step)  # so that a resumed run draws the same
        numpy.random.seed(step)
        helpers = {
            "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
            "log_metric": lambda key, value: metrics[str(key)].append(float(value)),
            "log_extra": lambda column, values: None,
        }
        try:
            values = function.values(attempts, helpers, self._loop.run_until_complete)
        except BadResult as error:
            return Reply([], {}, str(error))
        except (Exception, SystemExit) as error:
            return Reply([], {}, f"raised {user_code.described(error)}", traceback.format_exc())
        return Reply(values, {key: sum(some) / len(some) for key, some in metrics.items()})


def _imported(name: str) -> Callable[..., Any]:
    where, attribute = split_name(name)
    return user_code.function_in(user_code.module_for_this_process(where), where, attribute)
