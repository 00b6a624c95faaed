"""Writes the metrics as TensorBoard's events."""

import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raykeep.integrations.trackers.base import ROLLBACKS, STEPS, Point, Tracker, require
from raykeep.util.log import ignoring

_VERSION = 1  # of the file that says how far the events have got


class TensorBoard(Tracker):
    """Log to `log_dir`, or else to `tensorboard/` in the run folder."""

    replaces = True

    def __init__(self, log_dir: str | os.PathLike[str] | None = None) -> None:
        require("tensorboardX", "tensorboardX")
        # Now, as an import on the callback's thread could meet the same one on the driver's.
        import tensorboardX  # noqa: F401

        self._given = None if log_dir is None else Path(log_dir).expanduser().absolute()
        self._events: Any = None

    def open(self, status: Mapping[str, Any]) -> Mapping[str, float]:
        self.close("")
        self._folder = self._given or self.run.path / "tensorboard"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._progress = self._folder / f".raykeep-{self.run.id}.json"
        with ignoring(FileNotFoundError, ValueError):  # all is then written again
            return dict(json.loads(self._progress.read_bytes()))
        return {}

    def write(self, points: list[Point]) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        now = time.time()
        if self._events is None:
            # TensorBoard reads the files in the order of their names, which have whole seconds.
            self._events = EventsWriter(str(self._folder / "events"), f".{time.time_ns()}")
            # It then forgets what an earlier launch wrote from this step on.
            start = SessionLog(status=SessionLog.START)
            self._events.write_event(Event(wall_time=now, step=points[0][0], session_log=start))
        for step, values in points:
            event = Event(wall_time=now, step=step)
            for key in values.keys() - {STEPS, ROLLBACKS}:
                event.summary.value.add(tag=key, simple_value=values[key])
            self._events.write_event(event)
        self._events.flush()
        progress = {key: points[-1][1][key] for key in (STEPS, ROLLBACKS)}
        self._progress.write_text(json.dumps({"version": _VERSION, **progress}))

    def close(self, state: str) -> None:
        events, self._events = self._events, None
        if events is not None:
            events.close()
