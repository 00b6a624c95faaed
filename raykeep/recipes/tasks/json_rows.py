"""Reads JSON rows that follow one another or are in a list, whatever the file's suffix."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from raykeep import RaykeepError
from raykeep.recipes.tasks import rows
from raykeep.recipes.tasks.rows import Row
from raykeep.recipes.tasks.text_files import PIECE, require_text

_NOT_BLANK = re.compile("[^ \t\n\ufeff]")
_LONGEST_TOKEN = 16  # other than a string


def read_json(source: str, file: TextIO) -> Iterator[Row]:
    text = _Cursor(source, file)
    if text.peek() == "[":
        text.take("[")
        while text.peek() != "]":
            yield text.row()
            if text.peek() != "]":
                text.take(",")
        text.take("]")
    while text.peek():
        yield text.row()


class _Cursor:
    """Holds only the part of the file that it is in, as a list may be one line of gigabytes."""

    def __init__(self, source: str, file: TextIO) -> None:
        self._source, self._file = source, file
        self._decoder = json.JSONDecoder()
        self._text, self._at, self._line = "", 0, 1

    def _where(self, at: int) -> str:
        line = self._line + self._text.count("\n", self._at, at)
        return f"{self._source}, line {line}"

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        if len(rest) >= rows.MOST_BYTES:
            raise rows.too_large(self._where(self._at))
        more = self._file.read(max(PIECE, min(len(rest), rows.MOST_BYTES - len(rest))))
        if more:
            self._text, self._at = rest + more, 0
            require_text(self._source, self._line, self._text)
        return bool(more)

    def peek(self) -> str:
        """Return the next character that is not blank, or "" at the end."""
        while (found := _NOT_BLANK.search(self._text, self._at)) is None:
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def take(self, mark: str) -> None:
        if self.peek() != mark:
            raise RaykeepError(f"{self._where(self._at)}: not JSON: expecting ',' or ']'")
        self._at += 1

    def row(self) -> Row:
        where = self._where(self._at)
        value, end = self._value(where)
        if sum(self._text.count(each, self._at, end) for each in "[{") > rows.MOST_LEVELS:
            rows.require_shallow(where, value)
        if not isinstance(values := rows.named(value), dict):
            raise RaykeepError(
                f"{where}: a row must be an object with named values, not {value!r:.60}"
            )
        self._move(end)
        return Row(where, values)

    def _value(self, where: str) -> tuple[Any, int]:
        while True:
            try:
                return self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                near_the_end = error.pos > len(self._text) - _LONGEST_TOKEN
                may_go_on = near_the_end or error.msg.startswith("Unterminated")
                if not (may_go_on and self._read_more()):
                    where = self._where(error.pos)
                    raise RaykeepError(f"{where}: not JSON: {error.msg}") from error
            except ValueError as error:  # a number with thousands of digits
                raise RaykeepError(f"{where}: {error}") from error
            except RecursionError as error:
                raise rows.too_deep(where) from error
