"""Compares each completion's final answer with the right one."""

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from itertools import product, starmap
from typing import Any

from raykeep.errors import RaykeepError
from raykeep.rewards.final_answers import final_answers
from raykeep.util.log import ignored

Completion = str | Sequence[Mapping[str, Any]]

_NUMBER = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?")
_WORD = re.compile(r"(?<![\\a-zA-Z])[^\W\d_]{3}")
_OPERATOR = re.compile(r"[-+*/^_=\\]")
_SECONDS = 5  # for one comparison


def exact_match(completions: Sequence[Completion], answer: Sequence[Any], **_: Any) -> list[float]:
    """Give 1 to each completion whose final answer is spelt as its `answer` is.

    Letter case, spaces and the spelling of a number do not count. An answer may be a list of those
    that are right.
    """
    return _scores(completions, answer, _are_spelt_alike)


def math(completions: Sequence[Completion], answer: Sequence[Any], **_: Any) -> list[float]:
    """Give 1 where `exact_match` does, and where the two are equivalent in mathematics."""
    return _scores(completions, answer, _are_equivalent)


def _scores(
    completions: Sequence[Completion], answers: Sequence[Any], agree: Callable[[str, str], bool]
) -> list[float]:
    if isinstance(completions, str) or isinstance(answers, str) or len(completions) != len(answers):
        raise RaykeepError("completions and answer must be lists, with one answer to a completion")
    scores = []
    for completion, answer in zip(completions, answers, strict=True):
        given = dict.fromkeys(final_answers(_text_of(completion)))
        scores.append(float(any(starmap(agree, product(given, _right_answers(answer))))))
    return scores


def _text_of(completion: Completion) -> str:
    """Return a completion's text, which of a conversation is the last message's."""
    return completion if isinstance(completion, str) else completion[-1].get("content") or ""


def _right_answers(answer: Any) -> list[str]:
    answer = answer.tolist() if hasattr(answer, "tolist") else answer
    answers = answer if isinstance(answer, list | tuple) else [answer]
    if answers and all(isinstance(e, str | int | float | Decimal) and e == e for e in answers):
        spelt = (f"{Decimal(str(e)):f}" if isinstance(e, float) else str(e) for e in answers)
        if found := [every for _, every in map(final_answers, spelt) if every]:
            return found
    raise RaykeepError(f"an answer must be a text, a number or a list of them, not {answer!r:.80}")


def _normal(answer: str) -> object:
    text = " ".join(answer.replace("{,}", ",").replace("\\$", "$").split())
    if _NUMBER.fullmatch(text):
        return Decimal(text.replace(",", ""))
    is_a_formula = _OPERATOR.search(text) and not _WORD.search(text)  # in which R is not r
    return text if is_a_formula else text.casefold()


def _are_spelt_alike(given: str, right: str) -> bool:
    return _normal(given) == _normal(right)


def _are_equivalent(given: str, right: str) -> bool:
    if _are_spelt_alike(given, right):
        return True
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    from raykeep.rewards.equivalence import are_equivalent

    # The timeout is a signal, which only the main thread can have.
    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
    try:
        return bool(timeout(seconds)(are_equivalent)(given, right))
    except (TimeoutException, RecursionError) as error:
        ignored(error)
        return False
