"""Tries a reward function for `raykeep doctor`, on a few rows' own answers in the usual forms."""

import math
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from multiprocessing.connection import Connection
from typing import Any

from raykeep.recipes.config import RecipeConfig
from raykeep.recipes.tasks.conventions import GROUND_TRUTH, RewardInput
from raykeep.recipes.tasks.problems import Problem
from raykeep.recipes.tasks.reward_worker import Reply, RewardWorker
from raykeep.recipes.tasks.rewards import LOADING_SECONDS
from raykeep.util.log import ignored

STOPS = "stops"  # the level of what would stop a run
_FORMS = "{}", "\\boxed{{{}}}", "#### {}", "Answer: {}", "<think>.</think>\n<answer>{}</answer>"


def own_answer(config: RecipeConfig, problem: Problem) -> str | None:
    """Return a text of the row's answer, which is verl's if it has no other."""
    row = problem.row
    answer = row.get(config.data.answer if row.has(config.data.answer) else GROUND_TRUTH)
    answer = answer[0] if isinstance(answer, list) and answer else answer
    return answer if isinstance(answer, str) else None


def tried(
    config: RecipeConfig, name: str, problems: Sequence[Problem], encode: Callable[[str], list[int]]
) -> tuple[float | None, tuple[str, str] | None]:
    """Return the reward of the first row's answer, and the level and text of what is wrong."""
    answers = [own_answer(config, each) for each in problems]
    texts = [[form.format(answer or "0") for form in _FORMS] for answer in answers]
    attempts = [
        RewardInput(problem, text, encode(text))
        for problem, some in zip(problems, texts, strict=True)
        for text in some
    ]
    if isinstance(replies := _in_a_child(config, name, attempts), str):
        return None, (STOPS, replies)
    values = [None if each.error else each.values[0] for each in replies]
    errors = [
        each.error or (f"returned {value}" if value and not math.isfinite(value) else None)
        for each, value in zip(replies, values, strict=True)
    ]
    first = None if errors[0] else values[0]
    if failed := [n for n, error in enumerate(errors) if error]:
        stops = config.reward.strict or len(failed) == len(attempts)
        attempt = attempts[failed[0]]
        text = (
            f"on {attempt.text!r:.60} for {attempt.problem.row.where}, {name} {errors[failed[0]]}"
        )
        return first, (STOPS if stops else "warning", text + _hint(config, name) * stops)
    own = [each for each in values[: len(_FORMS)] if each is not None]
    if answers[0] is None or name == "format" or first is None or first > 0:
        return first, None
    text = f"the first row's own answer scores {first:g} with {name}"
    if max(own) > 0:
        return first, (
            "ok",
            f"{text}, and {max(own):g} as {texts[0][values.index(max(own))]!r:.60}",
        )
    return first, ("warning", f"{text}, also in a box or in tags{_hint(config, name)}")


def _hint(config: RecipeConfig, name: str) -> str:
    if config.reward.completions is not None or name in ("math", "exact_match"):
        return ""
    return ". If it expects completions in another form, set reward.completions to text or messages"


def _in_a_child(config: RecipeConfig, name: str, attempts: list[RewardInput]) -> list[Reply] | str:
    """Return a reply for each attempt, or why there is none. A run, too, outlives a crash."""
    context = multiprocessing.get_context("fork")
    mine, its = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(its, config, name, attempts))
    child.start()
    its.close()
    replies: list[Any] = []
    try:
        for seconds in LOADING_SECONDS, *[config.reward.timeout] * (len(attempts) + 1):
            if not mine.poll(seconds):
                return f"{name} did not return within {seconds:g} s (reward.timeout)"
            if isinstance(reply := mine.recv(), str):
                return reply
            replies.append(reply)
    except EOFError as error:
        ignored(error)
        return f"{name} crashed its process"
    finally:
        child.kill()
        child.join()
    return replies[2:]


def _serve(
    parent: Connection, config: RecipeConfig, name: str, attempts: list[RewardInput]
) -> None:
    """Send the error of loading, that of the whole batch's shape, and then each reply."""
    reward = config.reward
    with redirect_stdout(sys.stderr):
        worker = RewardWorker(
            config.data.answer, reward.pattern, os.getcwd(), sys.path, reward.completions
        )
        parent.send(worker.load([name]))
        error = worker.call(name, attempts, 0, config.steps).error or ""
        parent.send(f"{name} {error}" if error.startswith("returned") else None)
        for each in attempts:
            parent.send(worker.call(name, [each], 0, config.steps))
