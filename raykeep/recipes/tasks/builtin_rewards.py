"""Provides the built-in rewards. Each takes a completion's text and what it should match."""

import re
from decimal import Decimal
from typing import Any

_MARKED = re.compile(r"<answer>(.*?)</answer>|\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|####(.*)", re.S)
_NUMBER = re.compile(r"[-+]?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?")


def _final_answer(text: str) -> str:
    marked = [next(g for g in match.groups() if g is not None) for match in _MARKED.finditer(text)]
    return (marked[-1] if marked else text.rpartition("</think>")[2]).strip()


def _normal(text: str) -> object:
    text = " ".join(_final_answer(text).split()).removesuffix(".").casefold()
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) else text


def exact_match(completion: str, answer: Any) -> float:
    """Give 1 if the final answer is `answer`, which may be a list of those that are right."""
    answers = answer if isinstance(answer, list) else [answer]
    return float(any(_normal(completion) == _normal(str(each)) for each in answers))


def math(completion: str, answer: Any) -> float:
    from math_verify import parse, verify

    text = _final_answer(str(answer))
    if not (gold := parse(text if "$" in text else f"${text}$")):
        raise ValueError(f"the answer {answer!r} cannot be read as mathematics")
    return float(verify(gold, parse(completion)))


def format(completion: str, pattern: str) -> float:
    return float(re.fullmatch(pattern, completion.strip(), re.S) is not None)
