"""Logs each step's metrics and some of its completions. A resume repeats none."""

import math
import os
import time
from collections.abc import Iterable, Mapping
from typing import Any

import raykeep
from raykeep import jsonl
from raykeep.recipes.config import Log


class RunLog:
    def __init__(self, run: raykeep.Run, config: Log) -> None:
        self._run = run
        self._config = config
        self._size = 0  # of samples.jsonl, at the last finished step
        self._events: Any = None
        run.keep("records", self)

    def state_dict(self) -> dict[str, int]:
        return {"size": self._size}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._size = state["size"]

    def log(self, values: Mapping[str, Any]) -> None:
        self._run.log(**values)
        if self._config.tensorboard:
            self._to_tensorboard(values)

    def samples(self, rows: Iterable[Mapping[str, Any]]) -> None:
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

    def _to_tensorboard(self, values: Mapping[str, Any]) -> None:
        # Its SummaryWriter writes from a thread, which a kill would leave behind the last step.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        step, now = self._run.step, time.time()
        if self._events is None:
            (folder := self._run.path / "tensorboard").mkdir(exist_ok=True)
            self._events = EventsWriter(str(folder / "events"), f".{os.getpid()}")
            # TensorBoard then forgets what an earlier launch wrote from this step on.
            start = SessionLog(status=SessionLog.START)
            self._events.write_event(Event(wall_time=now, step=step, session_log=start))
        event = Event(wall_time=now, step=step)
        for key, value in values.items():
            if math.isfinite(value):
                event.summary.value.add(tag=key, simple_value=value)
        self._events.write_event(event)
        self._events.flush()
