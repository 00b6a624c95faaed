"""Turns a row into a prompt and its answer."""

import mimetypes
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from raykeep.recipes.config import Data, names_in
from raykeep.recipes.tasks.choices import choices_in
from raykeep.recipes.tasks.left_out import LeftOut
from raykeep.recipes.tasks.messages import as_chat, as_text, history_in, not_text, prompt_in
from raykeep.recipes.tasks.problems import Problem, Problems, Prompt
from raykeep.recipes.tasks.rows import Row, folded, is_empty
from raykeep.recipes.tasks.tables import Warn
from raykeep.rewards import final_answer

_MEDIA = re.compile(r"(?:\w+_)?(?:image|img|video|audio)s?(?:_\w+)?")
_PLACEHOLDER = re.compile(r"<\|?(?:image|video|audio)")
_TOTALS = re.compile(r"(?i)\s*(?:(?:grand |sub-?)?totals?|sum|summe|gesamt|合计|总计):?\s*")
_DECIMAL_COMMA = re.compile(r"-?(?![1-9]\d{0,2},\d{3}$)[\d.\s]+,\d+")  # and not 1,000
_ROLES = "system", "developer", "user", "assistant", "tool"
_OF_A_REPLY = "assistant", "gpt", "bot", "model", "ai"
_LONGEST_ANSWER = 200  # characters


class RowReader:
    """`needs_answer` says that a built-in reward will compare completions with the answer."""

    def __init__(self, data: Data, *, needs_answer: bool) -> None:
        self._data, self._needs_answer = data, needs_answer
        self._added, self._left_out = data.added_columns, LeftOut(data)
        self._answers = array("q")  # a hash of each
        self._notes: Counter[str] = Counter()
        self._first_rows: dict[str, str] = {}

    def problems(self, rows: Iterable[Row], warn: Warn) -> Problems:
        """Return each row's problem, and warn once of each kind of trouble."""
        problems = Problems.of(self._each(rows))
        self._left_out.check_answers(problems, self._answers, warn)
        for text, found in self._notes.items():
            warn(f"in {found} of {len(problems)} rows, first in {self._first_rows[text]}, {text}")
        return problems

    def _each(self, rows: Iterable[Row]) -> Iterator[Problem]:
        unseen, row = self._added, None
        for row in rows:
            unseen = [name for name in unseen if not row.has(name)]
            yield self._problem(row)
        if unseen and row is not None:  # a row may lack such a column, but not every row
            row.lookup(unseen[0])

    def _note(self, row: Row, text: str) -> None:
        self._notes[text] += 1
        self._first_rows.setdefault(text, row.where)

    def _problem(self, row: Row) -> Problem:
        data, prompt = self._data, self._prompt(row)
        _require_no_media(row, prompt)
        answer = row.require(data.answer) if self._needs_answer else row.get(data.answer)
        is_text = isinstance(answer, str)
        if is_text and row.may_have_decimal_commas and re.fullmatch(r"-?[\d.]+,\d+", answer):
            raise row.error(
                f"the comma in {answer} is ambiguous; write a decimal point, or save the file with "
                "commas between its columns"
            )
        final = self._final_answers(row, answer) if self._needs_answer else as_text(answer)
        self._left_out.check(row, prompt, answer)
        self._answers.append(hash(str(final)))
        taken = row.column(data.prompt), row.column(data.answer)
        rest = {name: value for name, value in row.values.items() if name not in taken}
        if answer is not None or row.has(data.answer):
            rest[data.answer] = as_text(answer)
        return Problem(prompt, Row(row.where, rest))

    def _prompt(self, row: Row) -> Prompt:
        data = self._data
        prompt = prompt_in(row, data.prompt)
        if isinstance(prompt, str) and _TOTALS.fullmatch(prompt):
            self._note(row, f"{data.prompt} looks like the label of a table's totals")
        if self._added:
            prompt = self._with_other_columns(row, prompt)
        if isinstance(prompt, str) and not (data.system or data.history):
            return prompt
        prompt = as_chat(prompt)
        self._look_at_the_messages(row, prompt)
        ends_with_a_reply = folded(prompt[-1]["role"]) in _OF_A_REPLY
        if ends_with_a_reply and data.last_reply is None:
            raise row.error(
                f"{data.prompt} ends with a reply of the assistant's, which may give the answer "
                "away. Set data.last_reply to drop, or to continue if the model is to go on with it"
            )
        if ends_with_a_reply and data.last_reply == "drop" and not (prompt := prompt[:-1]):
            raise row.error(f"{data.prompt} has nothing but the assistant's reply")
        return self._after_the_opening(row, prompt) if self._added else prompt

    def _with_other_columns(self, row: Row, prompt: Prompt) -> Prompt:
        """Put the context before the text or the user's last message, and the rest after it."""
        data = self._data
        before = [_text_in(row, each) for each in names_in(data.context)]
        after = [_text_in(row, each) for each in names_in(data.input)]
        if any(after) and not isinstance(prompt, str):
            raise row.error(f"data.input adds to a text, and {data.prompt} has messages")
        if columns := names_in(data.choices):
            answer = row.get(data.answer) if self._needs_answer else None
            after.append(choices_in(row, columns, data.first_label, answer))

        def joined(text: str) -> str:
            return "\n".join(filter(None, [*before, text, *after]))

        if isinstance(prompt, str) or not any([*before, *after]):
            return joined(prompt) if isinstance(prompt, str) else prompt
        if not (asked := [n for n, each in enumerate(prompt) if each["role"] == "user"]):
            raise row.error(f"{data.prompt} has no message of the user's to add columns to")
        last = prompt[at := asked[-1]]
        return [*prompt[:at], last | {"content": joined(last["content"])}, *prompt[at + 1 :]]

    def _look_at_the_messages(self, row: Row, chat: list[dict[str, Any]]) -> None:
        for message in chat:
            if message["role"] not in _ROLES:
                self._note(row, f"a message's role is none of {', '.join(_ROLES)}")
            elif message["role"] == "user" and is_empty(message["content"]):
                self._note(row, "a message of the user's is empty")

    def _after_the_opening(self, row: Row, chat: list[dict[str, Any]]) -> Prompt:
        """Put the system message and the history before the chat."""
        data, own = self._data, int(chat[0]["role"] == "system")
        opening, system = chat[:own], data.system and _text_in(row, data.system)
        if system and opening and system != opening[0]["content"]:
            raise row.error(f"{data.system} and {data.prompt} each have a system message")
        if system:
            opening = [{"role": "system", "content": system}]
        return [*opening, *(history_in(row, data.history) if data.history else ()), *chat[own:]]

    def _final_answers(self, row: Row, answer: Any) -> list[str]:
        """Return what a built-in reward will compare with, and refuse what is no answer."""
        name, found = self._data.answer, []
        if isinstance(answer, str) and answer.startswith(('{"', "{'")) and answer.endswith("}"):
            self._note(row, f"{name} looks like JSON. data.answer={name}.KEY takes one value of it")
        if isinstance(answer, dict):
            inner = " or ".join(_leaves(name, answer)) or f"{name}.KEY"
            raise row.error(
                f"{name} has named values, and is no answer. Set data.answer to {inner}"
            )
        for each in answer if isinstance(answer, list) else [answer]:
            if is_empty(each) or not isinstance(text := as_text(each), str):
                raise row.error(
                    f"{name} must be a text, a number or a list of them, not {answer!r:.60}"
                )
            found.append(final := text if text.isalnum() else final_answer(text))  # most are
            if not final:
                raise row.error(f"{name} has no final answer: {text!r:.60}")
            if "," in final and _DECIMAL_COMMA.fullmatch(final):
                self._note(row, f"{name} has a comma, which is never taken for a decimal point")
            if len(final) > _LONGEST_ANSWER:
                self._note(
                    row,
                    f"{name} is a long text with no final answer marked in it, as by "
                    "\\boxed{} or ####, so hardly a completion will match it",
                )
        return found


def _text_in(row: Row, column: str) -> str:
    if is_empty(value := row.get(column)):
        return ""
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "\n".join(value)
    if not isinstance(text := as_text(value), str):
        raise row.error(f"{column} must be text, not {value!r:.60}")
    return text


def _require_no_media(row: Row, prompt: Prompt) -> None:
    for column in _named_as_media(tuple(row.values)):
        is_there = not is_empty(value := row.values[column]) and value != "[]"
        if is_there and (_is_media(value) or _PLACEHOLDER.search(str(prompt))):
            raise not_text(row, column)


@lru_cache(maxsize=256)
def _named_as_media(columns: tuple[str, ...]) -> list[str]:
    return [each for each in columns if _MEDIA.fullmatch(folded(each))]


def _is_media(value: Any) -> bool:
    """Tell an image, its file or its URL from an `image_id` or the name of a container's image."""
    if isinstance(value, list):
        return any(map(_is_media, value))
    if isinstance(value, dict):
        return not is_empty(value.get("bytes")) or any(map(_is_media, value.values()))
    if isinstance(value, str):
        kind = mimetypes.guess_type(value.partition("?")[0].rstrip("\"']"))[0] or ""
        return kind.startswith(("image", "video", "audio")) or value.startswith(("http:", "https:"))
    return not (value is None or isinstance(value, int | float))


def _leaves(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(f"{name}.{key}", inner)
    else:
        yield name
