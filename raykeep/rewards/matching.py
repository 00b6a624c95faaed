"""Compares each completion's final answer with the right one."""

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from raykeep.errors import RaykeepError
from raykeep.rewards.final_answers import final_answer

Completion = str | Sequence[Mapping[str, Any]]

_NUMBER = re.compile(r"[-+]?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?")
_NOT_PROSE = re.compile(
    r"\\(?:text\w*|mbox|mathrm)\{[^{}]*\}|\\[A-Za-z]+|\b(?:a(?:rc)?)?(?:sin|cos|tan|cot|sec|csc)h?\b"
    r"|\b(?:sqrt|log|exp|mod|and)\b"
)
_PROSE = re.compile(r"\b[^\W\d_]{3,30}[:,]? [\w$*]|[\w$] [^\W\d_]{3}")
_DELIMITED = re.compile(r"(?<!\\)\$.*\$|\\[(\[]", re.S)
_SECONDS = 5  # Math-Verify's own default


def exact_match(completions: Sequence[Completion], answer: Sequence[Any], **_: Any) -> list[float]:
    """Give 1 to each completion whose final answer is spelt as its `answer` is.

    Letter case, spaces and the spelling of a number do not count. An answer may be a list of those
    that are right.
    """
    return _scores(completions, answer, _are_spelt_alike)


def math(completions: Sequence[Completion], answer: Sequence[Any], **_: Any) -> list[float]:
    """Give 1 where `exact_match` does, and where Math-Verify finds the two equivalent."""
    return _scores(completions, answer, _are_equivalent)


def _scores(
    completions: Sequence[Completion], answers: Sequence[Any], agree: Callable[[str, str], bool]
) -> list[float]:
    if isinstance(completions, str) or isinstance(answers, str) or len(completions) != len(answers):
        raise RaykeepError("completions and answer must be lists, with one answer to a completion")
    scores = []
    for completion, answer in zip(completions, answers, strict=True):
        given = final_answer(_text_of(completion))
        scores.append(float(any(agree(given, right) for right in _right_answers(answer))))
    return scores


def _text_of(completion: Completion) -> str:
    """Return a completion's text, which of a conversation is the last message's."""
    return completion if isinstance(completion, str) else completion[-1].get("content") or ""


def _right_answers(answer: Any) -> list[str]:
    answer = answer.tolist() if hasattr(answer, "tolist") else answer
    answers = answer if isinstance(answer, list | tuple) else [answer]
    if answers and all(isinstance(e, str | int | float | Decimal) and e == e for e in answers):
        spelt = (f"{Decimal(str(e)):f}" if isinstance(e, float) else str(e) for e in answers)
        if found := list(filter(None, map(final_answer, spelt))):
            return found
    raise RaykeepError(f"an answer must be a text, a number or a list of them, not {answer!r:.80}")


def _normal(answer: str) -> object:
    text = " ".join(answer.replace("{,}", ",").replace("\\$", "$").split()).casefold()
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) else text


def _are_spelt_alike(given: str, right: str) -> bool:
    return _normal(given) == _normal(right)


def _are_equivalent(given: str, right: str) -> bool:
    from math_verify import parse, verify

    if _are_spelt_alike(given, right):
        return True
    # Its timeout is a signal, which only the main thread can have.
    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
    gold, target = (parse(_for_parsing(each), parsing_timeout=seconds) for each in (right, given))
    return bool(verify(gold, target, timeout_seconds=seconds))


def _for_parsing(answer: str) -> str:
    """Box a bare formula, of which Math-Verify would take one number. Leave it a sentence."""
    is_a_sentence = _DELIMITED.search(answer) or _PROSE.search(_NOT_PROSE.sub("~", answer))
    return answer if is_a_sentence or "\n" in answer else f"\\boxed{{{answer}}}"
