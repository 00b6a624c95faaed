"""Appends rows to a JSON Lines file whose last writer may have been killed."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from raykeep.redaction.hiding import redact, redact_quotes
from raykeep.redaction.recognising import Grade


def append(
    path: Path,
    rows: Iterable[Mapping[str, Any]],
    *,
    sync: bool = False,
    default: Callable[[Any], Any] | None = None,
) -> int:
    """Append `rows` without their secrets, and return the file's new size.

    `default` is as for `json.dumps`. A last line that a kill or a full disk tore is ended first,
    so that it spoils no new row.
    """
    shown = redact(redact_quotes([*map(dict, rows)]), Grade.CERTAIN)
    data = "".join(json.dumps(row, default=default) + "\n" for row in shown).encode()
    with path.open("a+b") as file:
        if (size := file.tell()) and os.pread(file.fileno(), 1, size - 1) != b"\n":
            data = b"\n" + data
        file.write(data)
        file.flush()
        if sync:
            os.fdatasync(file.fileno())
        return file.tell()


def truncate(path: Path, size: int) -> None:
    """Drop what lies beyond `size`, such as the rows of an unfinished step. Creates the file."""
    with path.open("ab") as file:
        if file.tell() > size:
            file.truncate(size)
