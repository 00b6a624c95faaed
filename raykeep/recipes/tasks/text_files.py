"""Opens a text file for reading piece by piece, and names the line of what is not text."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from raykeep import RaykeepError

PIECE = 1 << 20  # characters


@contextmanager
def opened(source: str, path: Path) -> Iterator[TextIO]:
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeError as error:
        line = _first_damaged_line(path, encoding)
        raise RaykeepError(f"{source}, line {line}: not UTF-8; save it as that") from error


def _first_damaged_line(path: Path, encoding: str) -> int:
    line = 1
    with path.open(encoding=encoding, errors="replace") as file:
        while piece := file.read(PIECE):
            before, damage, _ = piece.partition("\N{REPLACEMENT CHARACTER}")
            line += before.count("\n")
            if damage:
                break
    return line


def require_text(source: str, line: int, text: str) -> None:
    """Refuse a NUL byte in `text`, which begins on that line."""
    if (at := text.find("\0")) >= 0:
        line += text.count("\n", 0, at)
        raise RaykeepError(f"{source}, line {line}: it has a NUL byte; save it as UTF-8")
