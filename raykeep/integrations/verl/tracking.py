"""Has verl's W&B, MLflow and TensorBoard loggers continue one tracked run through restarts.

`tracked.jsonl` in the run folder notes each row that is logged. A new launch learns from it
which steps the trackers already have, and sends again what W&B has not received. TensorBoard
replaces a step that is done again. The other two cannot, and get it under `redone-N/`.
"""

import json
import math
import os
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from numbers import Real
from pathlib import Path
from typing import Any
from unittest.mock import patch

from raykeep import RaykeepError
from raykeep.util.log import ignoring

_VERSION = 1
_AXIS = "step"
_OFFLINE = "wandb-offline"
_TAG = "raykeep.run_id"


def continue_in(folder: Path) -> None:
    """Call it once in verl's driver, before `fit`. It needs no `raykeep.Run`."""
    from verl.utils.tracking import Tracking

    init = Tracking.__init__

    @wraps(init)
    def open_continued(
        self: Any,
        project_name: str,
        experiment_name: str,
        default_backend: Any = "console",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        names = [default_backend] if isinstance(default_backend, str) else default_backend
        kinds = {_BACKENDS[name] for name in names if name in _BACKENDS}
        record = cache(partial(_Record, folder))
        backends = [kind(record()) for kind in kinds]
        with ExitStack() as stack:
            for each in backends:
                stack.enter_context(each.opening(project_name, experiment_name))
            init(self, project_name, experiment_name, default_backend, *args, **kwargs)
        for each in backends:
            if each.name in self.logger:  # verl goes on without an MLflow that it cannot reach
                self.logger[each.name] = each.around(self.logger[each.name])

    Tracking.__init__ = open_continued


class _Record:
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


class _Redone:
    """Gives the steps that a tracker already has a prefix, which counts the times of going back.

    `held` is the tracker's own word of its last step, for one that the record does not know.
    """

    def __init__(self, record: _Record, tracker: str, held: int) -> None:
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
                f"raykeep: {self._tracker} cannot replace verl's steps {step} to {self._held}, "
                f"which are done again. It gets their new values under redone-{self.count}/",
                file=sys.stderr,
            )
        self._last = -1
        prefix = f"redone-{self.count}/" if step <= self._held else ""
        return {prefix + key: value for key, value in data.items()}


class _Backend:
    """Stands in for one of verl's loggers."""

    name: str
    _logger: Any

    def __init__(self, record: _Record) -> None:
        self._record = record

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_logger"), name)

    def opening(self, project: str, experiment: str) -> Any:
        """Return a context in which verl opens the same tracked run as in earlier launches."""
        raise NotImplementedError

    def around(self, logger: Any) -> Any:
        self._logger = logger
        return self


class _WandB(_Backend):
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
        self._redone = _Redone(self._record, self.name, tracked.step - 1)
        if tracked.offline:  # which cannot resume, so each launch has the whole run
            self._put_earlier_launches_aside(Path(tracked.dir).parent)
        for row in self._record.of(self.name):
            if row.get("at", -1) >= self._next:
                self._send(row["values"], row["step"], row["at"])
        logger.log = self._log_with_the_next  # as verl logs its tables past this object
        return super().around(logger)

    def log(self, data: Mapping[str, Any], step: int) -> None:
        values, at = self._redone.renamed(data, step), max(step, self._next)
        noted = {"redone": self._redone.count, "at": at, "values": _numbers(values)}
        self._record.add(self.name, step=step, **noted)
        self._send(values, step, at)

    def _put_earlier_launches_aside(self, own: Path) -> None:
        """Leave one folder for `wandb sync`. Only the earlier ones have their tables."""
        earlier = [Path(row["folder"]) for row in self._record.of(_OFFLINE)]
        for path in earlier[-1:]:
            if path != own and path.parent == own.parent and path.exists():
                aside = own.parent / "earlier-launches" / str(len(earlier))
                aside.mkdir(parents=True, exist_ok=True)
                path.rename(aside / path.name)
        self._record.add(_OFFLINE, folder=str(own))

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


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    plain = {key: v.tolist() if getattr(v, "ndim", 1) == 0 else v for key, v in values.items()}
    return {key: float(v) for key, v in plain.items() if isinstance(v, Real) and math.isfinite(v)}


class _MLflow(_Backend):
    name = "mlflow"

    @contextmanager
    def opening(self, project: str, experiment: str) -> Iterator[None]:
        import mlflow

        start_run, log_params, tag = mlflow.start_run, mlflow.log_params, {_TAG: self._record.id}

        def resume(**options: Any) -> Any:
            if options.get("run_id"):
                return start_run(**options)
            query = f"tags.`{_TAG}` = '{self._record.id}'"
            found = mlflow.MlflowClient().search_runs([options["experiment_id"]], query)
            return start_run(found[0].info.run_id) if found else start_run(**options, tags=tag)

        def log_new_params(params: Mapping[str, Any]) -> None:
            """A parameter cannot change, and verl would give MLflow up. Later values are tags."""
            known = _mlflow_data().params
            log_params({key: value for key, value in params.items() if key not in known})
            later = (key for key in params if known.get(key, str(params[key])) != str(params[key]))
            mlflow.set_tags({f"raykeep.now.{key}": params[key] for key in later})

        with patch.multiple(mlflow, start_run=resume, log_params=log_new_params):
            yield

    def around(self, logger: Any) -> Any:
        held = int(_mlflow_data().metrics.get("training/global_step", -1))
        self._redone = _Redone(self._record, self.name, held)
        return super().around(logger)

    def log(self, data: Mapping[str, Any], step: int) -> None:
        values = self._redone.renamed(data, step)
        self._logger.log(values, step)
        self._record.add(self.name, step=step, redone=self._redone.count)


def _mlflow_data() -> Any:
    import mlflow

    active: Any = mlflow.active_run()
    return mlflow.get_run(active.info.run_id).data


class _TensorBoard(_Backend):
    name = "tensorboard"
    _has_begun = False

    @contextmanager
    def opening(self, project: str, experiment: str) -> Iterator[None]:
        """A folder that another run has written, such as a fork's origin, is left to that one."""
        default, own = f"tensorboard_log/{project}/{experiment}", f".raykeep-{self._record.id}"
        folder = Path(os.environ.get("TENSORBOARD_DIR", default)).absolute()
        if not (folder / own).exists() and any(folder.glob(".raykeep-*")):
            folder = folder.with_name(f"{folder.name}-{self._record.id[:8]}")
            os.environ["TENSORBOARD_DIR"] = str(folder)  # for verl's tables of samples too
        folder.mkdir(parents=True, exist_ok=True)
        (folder / own).touch()
        yield

    def log(self, data: Mapping[str, Any], step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        writer = self._logger.writer
        if not self._has_begun:  # TensorBoard then forgets what it has from this step on
            self._has_begun = True
            start = Event(session_log=SessionLog(status=SessionLog.START))
            writer.file_writer.add_event(start, step=step)
        self._logger.log(data, step)
        writer.flush()


_BACKENDS: dict[str, type[_Backend]] = {
    "wandb": _WandB,
    "tracking": _WandB,
    "mlflow": _MLflow,
    "tensorboard": _TensorBoard,
}
