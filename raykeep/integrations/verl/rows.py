"""Puts verl's metrics in `metrics.jsonl`, and reads back what a resume needs of them."""

import json
from collections.abc import Mapping
from typing import Any

import raykeep
from raykeep.util.log import ignoring

_STEP, _BATCHES = "training/global_step", "raykeep/batches"
_INITIAL, _RESULT = "initial/", "val-core/"


class Rows:
    """The run's summary gets only the validation of its last step, or that of `val_only`."""

    def __init__(self, run: raykeep.Run) -> None:
        self._run = run
        self._initial: dict[str, Any] = {}
        self._results: dict[int, dict[str, Any]] = {}  # of the last validation, by its step

    def beginning(self) -> tuple[int, int]:
        """Return verl's count at the run's start, and how far the run's own count is behind it.

        Earlier releases counted from 0 in a run that began from one of verl's checkpoints.
        """
        path, step = self._run.path / "metrics.jsonl", self._run.step
        if not (step and path.exists() and path.stat().st_size):
            return step, 0
        with path.open("rb") as rows:
            row = json.loads(rows.readline())
        behind = 0 if row["step"] else int(row.get(_STEP, 1)) - 1
        return row["step"] + behind, behind

    def log(self, data: Mapping[str, Any]) -> None:
        for key, value in data.items():
            with ignoring(raykeep.RaykeepError):  # a table or an image, for verl's own loggers
                self._run.log(**{key: value})
        if results := {key: value for key, value in data.items() if key.startswith(_RESULT)}:
            self._results = {self._run.step + 1: results}

    def log_before_training(self, data: Mapping[str, Any]) -> None:
        """Hold the first model's scores for the first row, under names of their own."""
        self._initial |= {_INITIAL + key: value for key, value in data.items()}

    def begin_step(self) -> None:
        initial, self._initial = self._initial, {}
        self.log(initial)

    def end(self) -> None:
        self.log(self._results.get(self._run.step, {}))

    def log_batches(self, count: int) -> None:
        if count != 1:
            self.log({_BATCHES: count})

    def batches_before_the_rollback(self, step: int) -> int:
        """Return how many of the loader's batches a step took when it was last done."""
        rollbacks = json.loads((self._run.path / "run.json").read_bytes())["rollbacks"]
        for aside in filter(None, (each["set_aside"] for each in reversed(rollbacks))):
            with ignoring(OSError), (self._run.path / aside / "metrics.jsonl").open("rb") as rows:
                for row in map(json.loads, rows):
                    if row["step"] == step:
                        return int(row.get(_BATCHES, 1))
        return 1
