"""Calls a reward function as the trainer that it was written for does: TRL, verl or ms-swift."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from raykeep.recipes.tasks.messages import as_chat
from raykeep.recipes.tasks.problems import Problem
from raykeep.recipes.tasks.rows import Row

GROUND_TRUTH = "reward_model.ground_truth"


@dataclass(frozen=True)
class RewardInput:
    problem: Problem
    text: str
    tokens: list[int]
    is_finished: bool = True


class BadResult(Exception):
    """A function has returned what is no reward. The message goes on from its name."""


class RewardFunction:
    """`completions` is `text`, `messages` or None, for a function whose trainer is not certain.

    verl's is known by the name `solution_str`, and ms-swift's by being a class, which TRL does not
    take, or an instance of its `ORM`.
    """

    def __init__(self, found: Any, answer: str, completions: str | None) -> None:
        bases = {each.__name__ for each in type(found).__mro__}
        self._is_swifts = isinstance(found, type) or not bases.isdisjoint({"ORM", "AsyncORM"})
        if isinstance(found, type):
            found = found(**{"args": None} if "args" in _named(found) else {})
        self._function, self._answer = found, answer
        self._completions = "text" if self._is_swifts else completions
        self._parameters = _named(found)
        kinds = (each.kind for each in inspect.signature(found).parameters.values())
        self._takes_any = inspect.Parameter.VAR_KEYWORD in kinds

    def values(
        self, attempts: Sequence[RewardInput], helpers: dict[str, Any], wait: Callable[[Any], Any]
    ) -> list[float | None]:
        """`helpers` are TRL's arguments other than columns, and `wait` runs a coroutine."""
        names = () if "completions" in self._parameters else self._parameters
        result: Any
        if "solution_str" in names:
            result = [self._call(self._for_verl(each)) for each in attempts]
            if all(map(inspect.isawaitable, result)):
                result = wait(_gathered(result))
        elif "solution_strs" in names:
            each_one = [self._for_verl(each) for each in attempts]
            result = self._call({f"{key}s": [one[key] for one in each_one] for key in each_one[0]})
        else:
            given = self._as_columns(attempts) | helpers
            result = self._call(given, *[given.pop("completions")] if self._is_swifts else ())
        if inspect.isawaitable(result):
            result = wait(result)
        is_a_list = hasattr(result, "__len__") and not isinstance(result, str | Mapping)
        if not is_a_list or len(result) != len(attempts):
            raise BadResult(
                f"returned {result!r:.60} for {len(attempts)} completions, not one value each"
            )
        return [_number(each, helpers["log_metric"]) for each in result]

    def _call(self, given: dict[str, Any], *first: Any) -> Any:
        taken = {k: v for k, v in given.items() if self._takes_any or k in self._parameters}
        return self._function(*first, **taken)

    def _for_verl(self, attempt: RewardInput) -> dict[str, Any]:
        row = attempt.problem.row
        # As in the file: the reader's copy of a nested answer has numbers as text.
        whole = Row(row.where, {k: v for k, v in row.values.items() if k != self._answer})
        name = GROUND_TRUTH if self._answer == "answer" else self._answer
        truth = whole.get(name) if whole.has(name) else row.lookup(self._answer)
        extra = copy.deepcopy(row.get("extra_info")) or {}
        if isinstance(extra, dict):
            extra |= {"num_turns": None, "rollout_reward_scores": {}}
        return {
            "data_source": row.get("data_source"),
            "solution_str": attempt.text,
            "ground_truth": truth,
            "extra_info": extra,
        }

    def _as_columns(self, attempts: Sequence[RewardInput]) -> dict[str, Any]:
        rows = [each.problem.row for each in attempts]
        names = [key for row in rows for key in row.values]
        # A parameter finds its column in any letter case.
        names += [name for name in self._parameters if any(row.column(name) for row in rows)]
        columns = {name: [row.get(name) for row in rows] for name in dict.fromkeys(names)}
        if self._answer in columns:
            columns.setdefault("answer", columns[self._answer])
        prompts = [each.problem.prompt for each in attempts]
        replies = [[{"role": "assistant", "content": each.text}] for each in attempts]
        of_swift = {
            "messages": [as_chat(p) + reply for p, reply in zip(prompts, replies, strict=True)],
            "response_token_ids": [each.tokens for each in attempts],
            "finish_reason": ["stop" if each.is_finished else "length" for each in attempts],
            "is_truncated": [not each.is_finished for each in attempts],
        }
        if self._completions == "messages":
            prompts = list(map(as_chat, prompts))
        completions = [
            each.text if self._completions == "text" or isinstance(prompt, str) else reply
            for each, prompt, reply in zip(attempts, prompts, replies, strict=True)
        ]
        ids = [each.tokens for each in attempts]
        of_trl = {"prompts": prompts, "completions": completions, "completion_ids": ids}
        return of_swift | columns | of_trl


def _named(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


async def _gathered(awaitables: list[Any]) -> list[Any]:
    """Let all end before an error is raised, so that none runs on into the next call."""
    results = await asyncio.gather(*awaitables, return_exceptions=True)
    for each in results:
        if isinstance(each, BaseException):
            raise each
    return results


def _number(value: Any, log_metric: Callable[[str, Any], None]) -> float | None:
    """Take a reward, or verl's dict with a `score` and other figures to log."""
    if isinstance(value, Mapping):
        if "score" not in value:
            raise BadResult(f"returned {value!r:.60}, which has no 'score'")
        for key, figure in value.items():
            if key != "score" and isinstance(figure, Real):
                log_metric(key, figure)
        value = value["score"]
    return None if value is None else float(value)
