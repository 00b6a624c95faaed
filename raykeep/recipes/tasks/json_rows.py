"""Reads JSON rows that follow one another or are in a list, whatever the file's suffix.

Python's own parser reads each row. The parsers that stream by themselves refuse NaN or change
numbers, and so would change the hash by which a resume knows its data.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from raykeep import RaykeepError
from raykeep.recipes.tasks import rows
from raykeep.recipes.tasks.rows import Row

_NOT_BLANK = re.compile("[^ \t\n\ufeff]")
_LONGEST_TOKEN = 16  # other than a string
_parse = json.JSONDecoder().raw_decode


def read_json(source: str, pieces: Iterator[str]) -> Iterator[Row]:
    text = _Cursor(source, pieces)
    if text.takes("["):
        while not text.takes("]"):
            yield text.row()
            if not text.takes(",") and text.peek() != "]":
                raise RaykeepError(f"{text.where()}: not JSON: expecting ',' or ']'")
    while text.peek():
        yield text.row()


class _Cursor:
    """Holds only the part of the file that it is in, as a list may be one line of gigabytes."""

    def __init__(self, source: str, pieces: Iterator[str]) -> None:
        self._source, self._pieces = source, pieces
        self._text, self._at, self._line = "", 0, 1

    def where(self) -> str:
        return f"{self._source}, line {self._line}"

    def peek(self) -> str:
        """Go to the next character that is not blank, and return it, or "" at the end."""
        while (found := _NOT_BLANK.search(self._text, self._at)) is None:
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def takes(self, mark: str) -> bool:
        """Pass the next character if it is `mark`, and say whether it was."""
        is_next = self.peek() == mark
        self._at += is_next
        return is_next

    def row(self) -> Row:
        where, (value, end) = self.where(), self._value()
        if sum(self._text.count(each, self._at, end) for each in "[{") > rows.MOST_LEVELS:
            rows.require_shallow(where, value)
        if not isinstance(values := rows.named(value), dict):
            raise RaykeepError(
                f"{where}: a row must be an object with named values, not {value!r:.60}"
            )
        self._move(end)
        return Row(where, values)

    def _value(self) -> tuple[Any, int]:
        while True:
            try:
                return _parse(self._text, self._at)
            except json.JSONDecodeError as error:
                near_the_end = error.pos > len(self._text) - _LONGEST_TOKEN
                may_go_on = near_the_end or error.msg.startswith("Unterminated")
                if not (may_go_on and self._read_more()):
                    self._move(error.pos)
                    raise RaykeepError(f"{self.where()}: not JSON: {error.msg}") from error
            except ValueError as error:  # a number with thousands of digits
                raise RaykeepError(f"{self.where()}: {error}") from error
            except RecursionError as error:
                raise rows.too_deep(self.where()) from error

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Double what is left of the text, so that a long row is parsed only a few times."""
        text = rest = self._text[self._at :]
        if len(rest) >= rows.MOST_BYTES:
            raise rows.too_large(self.where())
        for piece in self._pieces:
            text += piece
            if len(text) > min(2 * len(rest), rows.MOST_BYTES):
                break
        if len(text) > len(rest):
            self._text, self._at = text, 0
        return len(text) > len(rest)
