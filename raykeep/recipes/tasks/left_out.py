"""Refuses a row whose prompt lacks what the model needs: choices, facts or instructions."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy

from raykeep import RaykeepError
from raykeep.recipes.config import Data, names_in
from raykeep.recipes.tasks.messages import as_text
from raykeep.recipes.tasks.problems import Problems, Prompt
from raykeep.recipes.tasks.rows import Row, folded, is_empty, parts_of
from raykeep.recipes.tasks.tables import Warn

# Columns that belong in a prompt, by the key that puts them there.
_NAMES = {
    "input": "input",
    "system": "system|system_prompt",
    "history": "history",
    "context": "contexts?|passages?|body|story|article|paragraphs?|premise|table|facts",
    "choices": "(?:answer_)?(?:options|choices)|endings|alternatives",
    None: "tools",
}
_ONE_CHOICE = re.compile(r"(?:option|choice|answer)[ _]?[a-j\d]|op[a-j]|[a-j]")
_NO_PART_OF_A_QUESTION = re.compile(
    r"(?:.*[ _])?(?:u?u?id|idx|index|url|solution|rationale|explanation|answer|response|output|"
    r"reward_model|extra_info)s?"
)
_WORDS = re.compile(r"[^\W\d_]{2} \w|[\u4e00-\u9fff]{2}")
_RARE = 0.01  # the share of rows up to which answers that disagree are taken for slips


class LeftOut:
    def __init__(self, data: Data) -> None:
        self._data = data
        settled = *data.added_columns, *names_in(data.ignore)
        self._settled = {folded(name) for name in (data.prompt, data.answer, *settled)}
        self._settled |= {folded(parts_of(name)[0]) for name in settled}

    def check(self, row: Row, prompt: Prompt, answer: Any) -> None:
        """Refuse a column that is named as a part of prompts, or holds a letter's choices."""
        for column, key in _of_a_prompt(tuple(row.values)):
            if folded(column) not in self._settled and _is_absent(row.values[column], prompt):
                raise _refusal(row, [column], key)
        is_a_label = isinstance(answer, str | int) and re.fullmatch(r"[A-J\d]", str(answer))
        if is_a_label and not self._data.choices:
            self._check_choices(row, prompt, str(answer))

    def _check_choices(self, row: Row, prompt: Prompt, label: str) -> None:
        named = _of_one_choice(tuple(row.values), is_a_number=label.isdigit())
        columns = [each for each in named if folded(each) not in self._settled]
        if len(columns) > 1 and _is_absent([row.values[each] for each in columns], prompt):
            raise _refusal(row, columns, "choices")
        if label.isalpha() and not re.search(rf"\b{label}\b ?[).:]", _text_of(prompt)):
            others = {k: v for k, v in row.values.items() if folded(k) not in self._settled}
            for path, value in _collections(others, label):
                if folded(path) not in self._settled and _is_absent(value, prompt):
                    raise _refusal(row, [path], "choices")

    def check_answers(self, problems: Problems, answers: Sequence[int], warn: Warn) -> None:
        """Look into one prompt with several answers. `answers` has a hash of each problem's."""
        first, later = problems.disagreeing(numpy.asarray(answers))
        if not later:
            return
        one, other = first[0].row, later[0].row
        columns = [
            name
            for name, value in other.values.items()
            if value != one.values.get(name)
            and folded(name) not in self._settled
            and not _NO_PART_OF_A_QUESTION.fullmatch(folded(name))
        ]
        text = f"it has the prompt of {one.where} and another answer"
        if len(later) <= len(problems) / 2:  # then only words are likely to be the question's
            columns = [
                c for c in columns if all(_WORDS.search(str(r.get(c))) for r in (one, other))
            ]
        if columns and len(later) > _RARE * len(problems):
            raise _refusal(other, columns, "context", f"{text}, so ")
        warn(f"in {len(later)} of {len(problems)} rows, first in {other.where}, {text}")


def _refusal(row: Row, columns: list[str], key: str | None, why: str = "") -> RaykeepError:
    listed = f"[{','.join(columns)}]"
    what = f"column {columns[0]!r} is" if len(columns) == 1 else f"columns {listed} are"
    adding = f"data.{key}={columns[0] if len(columns) == 1 else listed} to add that, or "
    return row.error(
        f"{why}the {what} missing from the prompt. Set {adding if key else ''}"
        f"data.ignore={listed} to train without it"
    )


@lru_cache(maxsize=256)
def _of_a_prompt(columns: tuple[str, ...]) -> list[tuple[str, str | None]]:
    pairs = ((column, key) for column in columns for key in _NAMES)
    return [(column, key) for column, key in pairs if re.fullmatch(_NAMES[key], folded(column))]


@lru_cache(maxsize=256)
def _of_one_choice(columns: tuple[str, ...], *, is_a_number: bool) -> list[str]:
    """Beside an answer that is a number, `a` and `b` may be the terms of a sum."""
    return [c for c in columns if _ONE_CHOICE.fullmatch(folded(c)) and len(c) > is_a_number]


def _collections(values: dict[str, Any], label: str, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each list or mapping, at any depth, in which the letter could stand for an item."""
    for name, value in values.items():
        if isinstance(value, dict) and label not in value and "text" not in value:
            yield from _collections(value, label, f"{path}{name}.")
        elif isinstance(value, dict) or (isinstance(value, list) and len(value) > 1):
            yield f"{path}{name}", value


def _text_of(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(each["content"] for each in prompt)


def _is_absent(value: Any, prompt: Prompt) -> bool:
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return any(_is_absent(each, prompt) for each in inner)
    if is_empty(value) or value in ("[]", "{}"):
        return False
    return "".join(str(as_text(value)).split()) not in "".join(_text_of(prompt).split())
