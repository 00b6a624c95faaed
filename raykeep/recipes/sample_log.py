"""Logs some of each step's completions. A resume repeats none."""

from collections.abc import Iterable, Mapping
from typing import Any

import raykeep
from raykeep.recipes.config import Log
from raykeep.util import jsonl


class SampleLog:
    def __init__(self, run: raykeep.Run, config: Log) -> None:
        self._run = run
        self._config = config
        self._size = 0  # of samples.jsonl, at the last finished step
        run.keep("records", self)

    def state_dict(self) -> dict[str, int]:
        return {"size": self._size}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._size = state["size"]

    def on_change(self, old: object, new: object) -> None:
        """Keep the file's size, which follows from no setting."""

    def add(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Append the first `log.samples` rows, and each that has an `error`, to `samples.jsonl`."""
        chosen = [row for n, row in enumerate(rows) if n < self._config.samples or "error" in row]
        if not chosen:
            return
        path, step = self._run.path / "samples.jsonl", self._run.step
        finite = ({k: None if v != v else v for k, v in row.items()} for row in chosen)
        jsonl.truncate(path, self._size)
        self._size = jsonl.append(
            path, ({"step": step, **r} for r in finite), sync=True, default=str
        )
