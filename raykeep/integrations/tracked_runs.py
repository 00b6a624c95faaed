"""Has a trainer's own W&B and TensorBoard loggers continue one tracked run through restarts.

`tracked.jsonl` in the run folder notes each row that is logged. A new launch learns from it
which steps the trackers already have, and sends again what W&B has not received. TensorBoard
replaces a step that is done again. W&B cannot, and gets it under `redone-N/`.
"""

import json
import math
import os
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any
from unittest.mock import patch

from raykeep import RaykeepError
from raykeep.util.log import ignoring

_VERSION = 1
_AXIS = "step"
_OFFLINE = "wandb-offline"


class Record:
    """The rows that the trackers have been given, in this launch and in earlier ones."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "tracked.jsonl"
        self.id = next((row["id"] for row in self._rows()), "")
        if not self.id:
            self.id = uuid.uuid4().hex
            with ignoring(FileNotFoundError):  # a mirror has the run's id, and not this file
                self.id = json.loads((folder / "run.json").read_bytes())["id"] or self.id
            self.add("")

    def of(self, tracker: str) -> Iterator[dict[str, Any]]:
        return (row for row in self._rows() if row["to"] == tracker)

    def add(self, tracker: str, **values: Any) -> None:
        row = {"version": _VERSION, "id": self.id, "to": tracker, **values}
        with ignoring(OSError), self._path.open("a") as file:
            file.write("\n" + json.dumps(row))  # which ends a line that a death has torn

    def _rows(self) -> Iterator[dict[str, Any]]:
        with ignoring(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                with ignoring(ValueError):
                    if (row := json.loads(line))["version"] > _VERSION:
                        raise RaykeepError(f"a newer raykeep has written {self._path}")
                    yield row


class Redone:
    """Gives the steps that a tracker already has a prefix, which counts the times of going back.

    `held` is the tracker's own word of its last step, for one that the record does not know.
    """

    def __init__(self, record: Record, tracker: str, held: int) -> None:
        self._tracker = tracker
        if held >= 0 and not any(record.of(tracker)):
            record.add(tracker, step=held, redone=0)
        self._held, self._last, self.count = -1, -1, 0
        for row in record.of(tracker):
            self._last, self.count = row["step"], row["redone"]
            self._held = max(self._held, self._last)

    def renamed(self, data: Mapping[str, Any], step: int) -> dict[str, Any]:
        if step <= self._last:
            self.count += 1
            print(
                f"raykeep: {self._tracker} cannot replace the steps {step} to {self._held}, "
                f"which are done again. It gets their new values under redone-{self.count}/",
                file=sys.stderr,
            )
        self._last = -1
        prefix = f"redone-{self.count}/" if step <= self._held else ""
        return {prefix + key: value for key, value in data.items()}


class Backend:
    """Stands in for one of a trainer's loggers."""

    name: str
    _logger: Any

    def __init__(self, record: Record) -> None:
        self._record = record

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_logger"), name)

    def opening(self, project: str, experiment: str) -> Any:
        """Return a context in which the trainer opens the tracked run of earlier launches."""
        raise NotImplementedError

    def around(self, logger: Any) -> Any:
        self._logger = logger
        return self


class WandB(Backend):
    """W&B's own step can never go back, so after a step that is done again it runs ahead."""

    name = "wandb"

    @contextmanager
    def opening(self, project: str, experiment: str) -> Iterator[None]:
        import wandb

        init: Any = wandb.init

        def resume(**options: Any) -> Any:
            own = {"id": self._record.id, "resume": "allow"}
            unset = {"id": "WANDB_RUN_ID", "resume": "WANDB_RESUME"}
            return init(**{k: v for k, v in own.items() if not os.environ.get(unset[k])} | options)

        with patch.object(wandb, "init", resume):
            yield

    def around(self, logger: Any) -> Any:
        tracked = self._tracked = logger.run
        if tracked.settings.mode in ("shared", "disabled"):  # which have no step
            return logger
        self._next, self._has_axis = tracked.step, False
        self._redone = Redone(self._record, self.name, tracked.step - 1)
        if tracked.offline:  # which cannot resume, so each launch has the whole run
            put_earlier_launches_aside(tracked, self._record)
        for row in self._record.of(self.name):
            if row.get("at", -1) >= self._next:
                self._send(row["values"], row["step"], row["at"])
        logger.log = self._log_with_the_next  # as a trainer logs its tables past this object
        return super().around(logger)

    def log(self, data: Mapping[str, Any], step: int) -> None:
        values, at = self._redone.renamed(data, step), max(step, self._next)
        noted = {"redone": self._redone.count, "at": at, "values": numbers(values)}
        self._record.add(self.name, step=step, **noted)
        self._send(values, step, at)

    def _send(self, values: Mapping[str, Any], step: int, at: int) -> None:
        if at != step and not self._has_axis:
            self._has_axis = True
            self._tracked.define_metric(_AXIS)
            self._tracked.define_metric("*", step_metric=_AXIS)
        # W&B would hold the row back until the next step, and lose it in a death.
        self._tracked.log({**values, _AXIS: step}, step=at, commit=True)
        self._next = at + 1

    def _log_with_the_next(self, data: Any, step: int | None = None, **options: Any) -> None:
        if step is None:
            self._tracked.log(data, **options)
            self._next = max(self._next, self._tracked.step)
        else:
            self._next = max(step, self._next)
            self._tracked.log(data, step=self._next, commit=False)


def put_earlier_launches_aside(tracked: Any, record: Record) -> None:
    """Leave one folder of an offline run for `wandb sync`. The earlier ones have its tables."""
    own, earlier = Path(tracked.dir).parent, [Path(row["folder"]) for row in record.of(_OFFLINE)]
    for path in earlier[-1:]:
        if path != own and path.parent == own.parent and path.exists():
            aside = own.parent / "earlier-launches" / str(len(earlier))
            aside.mkdir(parents=True, exist_ok=True)
            path.rename(aside / path.name)
    record.add(_OFFLINE, folder=str(own))


def in_mlflow() -> Any:
    """Return the parameters and the last metrics of MLflow's active run."""
    import mlflow

    active: Any = mlflow.active_run()
    return mlflow.get_run(active.info.run_id).data


def log_new_params(
    log_params: Callable[..., Any], params: Mapping[str, Any], *args: Any, **options: Any
) -> Any:
    """MLflow refuses to change a parameter, so a later value becomes a tag."""
    import mlflow

    known = in_mlflow().params
    later = (key for key in params if known.get(key, str(params[key])) != str(params[key]))
    mlflow.set_tags({f"raykeep.now.{key}": params[key] for key in later})
    return log_params({k: v for k, v in params.items() if k not in known}, *args, **options)


def numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """Return those that are one finite number."""
    plain = {key: v.tolist() if getattr(v, "ndim", 1) == 0 else v for key, v in values.items()}
    return {key: float(v) for key, v in plain.items() if isinstance(v, Real) and math.isfinite(v)}


def own_board(folder: Path, record: Record) -> Path:
    """Return the folder for TensorBoard's events: this one, unless another run has written it."""
    own = f".raykeep-{record.id}"
    if not (folder / own).exists() and any(folder.glob(".raykeep-*")):
        folder = folder.with_name(f"{folder.name}-{record.id[:8]}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / own).touch()
    return folder


def forget_from(step: int, writer: Any) -> None:
    """Have TensorBoard drop what a `SummaryWriter`'s folder has from this step on."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog

    writer.file_writer.add_event(Event(session_log=SessionLog(status=SessionLog.START)), step=step)
