"""Stores the metrics and step times of a training that has no `raykeep.Run` to do that."""

import json
import mmap
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from raykeep.launch.training import the_launch
from raykeep.redaction.hiding import redact
from raykeep.redaction.recognising import Grade
from raykeep.store import launching
from raykeep.store.folder import RunFolder
from raykeep.store.metrics import plain
from raykeep.store.timings import add_step_time
from raykeep.util.log import ignoring, reporting

Row = dict[str, Any]


class Reports:
    """Those of the training in the run folder `path`, which goes on after step `first`.

    Making it drops the rows of later steps. Steps count from 1 here, and from 0 in the files.
    """

    def __init__(self, path: Path, first: int) -> None:
        self._folder, self._attempt = RunFolder(path), the_launch().attempt
        self._began: float | None = None
        self.last_dropped = first

        def is_lost(row: Row) -> bool:
            self.last_dropped = max(self.last_dropped, row["step"] + 1)
            return bool(row["step"] >= first)

        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.metrics.touch()
        self._row, self._offset = drop_last_rows(self._folder.metrics, is_lost)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        """Add to that step's row. What comes before the first step is in its row, as `initial/`."""
        index, last = max(step - 1, 0), self._row.get("step", -1)
        if index < last:
            return
        row = dict(self._row) if index == last else {"step": index}
        for name, value in values.items():
            with ignoring(TypeError):  # such as an image for a tracker
                row[name if step else f"initial/{name}"] = plain(value)
        row |= {"step": index, "global_step": index + 1}
        with reporting("storing the metrics"), self._folder.metrics.open("r+b") as file:
            if index > last and self._row:
                file.seek(self._offset)
                line = file.readline()
                self._offset += len(line) * line.endswith(b"\n")  # a full disk may have torn it
            self._row = row
            file.seek(self._offset)
            file.write(json.dumps(redact(row, Grade.CERTAIN)).encode() + b"\n")
            file.truncate()
            os.fdatasync(file.fileno())

    def begin_step(self) -> None:
        """A later step's time runs from the end of the one before, so the pace has all of it."""
        self._began = self._began or time.time()

    def end_step(self, step: int) -> None:
        began, self._began = self._began, time.time()
        add_step_time(self._folder, self._attempt, step - 1, began or self._began, self._began)


def drop_last_rows(path: Path, is_lost: Callable[[Row], bool]) -> tuple[Row, int]:
    """Cut the lost and the torn rows off a JSON Lines file. Returns the last one, and its offset.

    It reads from the end, as a file of samples may be very large.
    """
    row: Row = {}
    with ignoring(FileNotFoundError), path.open("r+b") as file:
        start = end = file.seek(0, os.SEEK_END)
        if end:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                while end and not row:
                    start = data.rfind(b"\n", 0, end - 1) + 1
                    with ignoring(ValueError, TypeError):
                        found = json.loads(data[start:end])
                        row = {} if is_lost(found) or data[end - 1 : end] != b"\n" else found
                    end = end if row else start
            file.truncate(end)
        return row, start
    return row, 0


def trainings_to_come() -> list[Path]:
    """Return the run folders of the earlier starts' trainings that this start has not yet begun."""
    launch = the_launch()
    records = (each for each in launching.read_trainings(launch.folder) if not each.is_of(launch))
    return [each.folder_below(launch.shared_folder).path for each in records]
