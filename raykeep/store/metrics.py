"""`metrics.jsonl`: one row for each finished step."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def plain(value: Any) -> Any:
    """Strict JSON's version of a logged value: arrays become lists, NaN and infinity null."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"a {type(value).__name__} has no JSON form")


class Metrics:
    def __init__(self, path: Path, size: int) -> None:
        """Drops what lies beyond `size`: the row of a step that was killed before its mark."""
        self._path = path
        with path.open("ab") as file:
            if file.tell() > size:
                file.truncate(size)

    def append(self, row: Mapping[str, Any]) -> int:
        """Returns the file's new size."""
        with self._path.open("ab") as file:
            file.write(json.dumps(row).encode() + b"\n")
            file.flush()
            os.fdatasync(file.fileno())
            return file.tell()
