"""Has the Trainer's own tracker callbacks continue one run, with each step's figures once.

Each log is noted before a tracker gets it. After a restart the tracker is sent what a death has
kept from it. It is not sent a figure that it has; another value for one goes under `redone-N/`.
"""

import copy
import os
import re
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from raykeep.integrations import patching
from raykeep.integrations.huggingface import tracker_runs
from raykeep.integrations.tracked_runs import (
    Record,
    forget_from,
    in_mlflow,
    numbers,
    put_earlier_launches_aside,
)
from raykeep.util.log import reporting

Row = dict[str, Any]
_DATED = re.compile(r"\w+\d\d_\d\d-\d\d-\d\d_.*")  # the default name of TensorBoard's folder
_QUIET_SECONDS = 600.0  # for which W&B is not asked again, as each failure holds a step up


class _Tracker:
    """Follows one callback through a training, and until the next one begins."""

    name: str

    def __init__(self, callback: Any, args: Any, folder: Path) -> None:
        # MLflow's ends whatever run is active when it is freed, which must not be put off.
        self._callback, self._args, self._folder = weakref.ref(callback), args, folder
        self._record = Record(folder)
        self._run: str | None = None
        self._held: dict[tuple[int, str], float] = {}  # of the steps that may be logged again
        self._restarts = 0

    @property
    def callback(self) -> Any:
        return self._callback()

    def on_train_begin(self, begin: Callable[[], Any], state: Any, **context: Any) -> Any:
        self._prepare()
        control = begin()
        with reporting(f"continuing {self.name}'s run"):
            self._run = self._opened()
            if self._run is not None:
                tracker_runs.runs.claim(self.name, self._run, self._folder)
                self._catch_up(state, context)
        return control

    def _catch_up(self, state: Any, context: dict[str, Any]) -> None:
        noted = [row for row in self._record.of(self.name) if row["run"] == self._run]
        self._restarts = sum("first" in row for row in noted)
        rows = {(row["step"], *row["values"]): row for row in noted if "values" in row}
        first, self._held = state.global_step, {}
        self._record.add(self.name, run=self._run, first=first)
        for row, lacking in self._lacking([*rows.values()], first):
            step, then = row["step"], copy.copy(state)
            if lacking and step <= first:
                then.global_step, send = step, _senders[type(self)]
                self._send_again(step, lacking)
                send(self.callback, self._args, then, None, logs=dict(lacking), **context)
            if step >= first:
                held = (e for e in row["values"].items() if step == first or e[0] not in lacking)
                self._held |= {(step, key): value for key, value in held}

    def on_log(self, step: int, logs: dict[str, Any]) -> dict[str, Any]:
        """Return what the tracker is to get of these."""
        if self._run is None or self._opened() != self._run:  # which the script may have ended
            return logs
        new, now = {}, numbers(logs)
        for key, value in logs.items():
            if (step, key) not in self._held:
                new[key] = value
            elif self._held[step, key] != now.get(key):
                new[f"redone-{self._restarts}/{key}"] = value
        if new:
            self._note(step, numbers(new))
        return new

    def _note(self, step: int, values: Row, **more: Any) -> None:
        self._record.add(self.name, run=self._run, step=step, values=values, **more)

    def _prepare(self) -> None:
        """Set the callback up for the run of the earlier starts."""

    def _opened(self) -> str | None:
        """Return what names the run that the callback has open, or None to leave it alone."""
        raise NotImplementedError

    def _lacking(self, rows: list[Row], first: int) -> Iterator[tuple[Row, Row]]:
        """Yield each row, with those of its values that the tracker does not have."""
        raise NotImplementedError

    def _send_again(self, step: int, values: Row) -> None:
        """Hear that these values are about to be sent again."""


class _WandB(_Tracker):
    name = "wandb"
    _next = 0  # the least number that the next row can have
    _quiet_until = 0.0

    def _opened(self) -> str | None:
        tracked = self.callback._wandb.run
        if tracked is None or tracked.settings.mode in ("shared", "disabled"):  # with no step
            return None
        return str(tracked.id)

    def _lacking(self, rows: list[Row], first: int) -> Iterator[tuple[Row, Row]]:
        if (tracked := self.callback._wandb.run).offline:  # so each launch has the whole run
            put_earlier_launches_aside(tracked, self._record)
        self._next = received = self._count()
        for row in sorted(rows, key=lambda row: row["step"]):
            yield row, row["values"] if row["at"] >= received else {}

    def _note(self, step: int, values: Row, **more: Any) -> None:
        if time.monotonic() >= self._quiet_until:
            with reporting("asking W&B for its step"):
                self._quiet_until = time.monotonic() + _QUIET_SECONDS
                self._next, self._quiet_until = self._count(), 0.0
        super()._note(step, values, at=self._next)
        self._next += 1

    def _count(self) -> int:
        """Return how many rows W&B has, with those of the script. An offline run cannot resume."""
        tracked = self.callback._wandb.run
        return 0 if tracked.offline else int(tracked.step)

    def _send_again(self, step: int, values: Row) -> None:
        if not self.callback._wandb.run.offline:
            self._note(step, values)


class _MLflow(_Tracker):
    name = "mlflow"

    def _opened(self) -> str | None:
        active = self.callback._ml_flow.active_run()
        return str(active.info.run_id) if active else None

    def _lacking(self, rows: list[Row], first: int) -> Iterator[tuple[Row, Row]]:
        """The callback logs in the background, and replaces the signs that MLflow refuses."""
        history = partial(self.callback._ml_flow.MlflowClient().get_metric_history, self._run)
        names = in_mlflow().metrics if rows else ()
        held = {(each.step, name) for name in names for each in history(name)}
        stored = cache(partial(re.compile(r"[^\w\-. :/]", re.ASCII).sub, "_"))
        for row in rows:
            step, values = row["step"], row["values"].items()
            yield row, {k: v for k, v in values if held.isdisjoint({(step, k), (step, stored(k))})}


class _TensorBoard(_Tracker):
    """The callback flushes each log, and TensorBoard can drop the steps that were lost."""

    name = "tensorboard"

    def _prepare(self) -> None:
        callback, writer = self.callback, self.callback.tb_writer
        given = getattr(callback, "logging_dir", getattr(self._args, "logging_dir", None))
        given = self._opened() if writer else given
        earlier = [row["run"] for row in self._record.of(self.name) if "first" in row][-1:]
        is_default = given is None or _DATED.fullmatch(Path(given).name)
        if earlier and is_default and given != earlier[0] and Path(earlier[0]).is_dir():
            callback.tb_writer = callback._SummaryWriter(log_dir=earlier[0])

    def on_log(self, step: int, logs: dict[str, Any]) -> dict[str, Any]:
        if self._run and self.callback.tb_writer is None:  # the training's end has closed it
            self.callback.tb_writer = self.callback._SummaryWriter(log_dir=self._run)
        return super().on_log(step, logs)

    def _opened(self) -> str | None:
        writer = self.callback.tb_writer
        folder = writer and str(writer._get_file_writer().get_logdir())
        return folder if not folder or "://" in folder else os.path.abspath(folder)

    def _lacking(self, rows: list[Row], first: int) -> Iterator[tuple[Row, Row]]:
        if any(row["step"] > first for row in rows):  # as other runs may share the folder
            for _ in range(2):  # its server takes the first such event for the run's start
                forget_from(first + 1, self.callback.tb_writer)
        return ((row, row["values"] if row["step"] > first else {}) for row in rows)


class _Comet(_Tracker):
    name = "comet"

    def on_train_begin(self, begin: Callable[[], Any], state: Any, **context: Any) -> Any:
        earlier, key = [*self._record.of(self.name)], "COMET_EXPERIMENT_KEY"
        with ExitStack() as stack:
            if earlier and not any(map(os.environ.get, (key, "COMET_START_MODE", "COMET_MODE"))):
                os.environ[key] = earlier[-1]["run"]
                stack.callback(os.environ.pop, key, None)
            control = begin()
        with reporting("noting Comet's experiment"):
            self._record.add(self.name, run=self.callback._experiment.get_key())
        return control


_KINDS = {
    "WandbCallback": _WandB,
    "MLflowCallback": _MLflow,
    "TensorBoardCallback": _TensorBoard,
    "CometCallback": _Comet,
}
_senders: dict[type[_Tracker], Callable[..., Any]] = {}  # each callback's own `on_log`
_followed: list[_Tracker] = []


@contextmanager
def continued(trainer: Any, folder: Path) -> Iterator[None]:
    """Surround a training on global rank 0, which is the one that logs."""
    from transformers import integrations

    _followed.clear()
    for name, kind in _KINDS.items():
        cls: Any = getattr(integrations, name, ())
        for callback in (e for e in trainer.callback_handler.callbacks if isinstance(e, cls)):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _followed.append(kind(callback, trainer.args, folder))
            if kind not in _senders:  # on the class, as a subclass's attributes are kept state
                _senders[kind] = cls.on_log
                patching.wrap(cls, "on_train_begin", _on_train_begin)
                patching.wrap(cls, "on_log", _on_log)
    with tracker_runs.runs.training(folder):
        yield


def _tracker_of(callback: Any) -> _Tracker | None:
    return next((each for each in _followed if each.callback is callback), None)


def _on_train_begin(
    begin: Callable[..., Any], callback: Any, args: Any, state: Any, *rest: Any, **context: Any
) -> Any:
    begin = partial(begin, callback, args, state, *rest, **context)
    if (tracker := _tracker_of(callback)) is None:
        return begin()
    return tracker.on_train_begin(begin, state, model=context.get("model"))


def _on_log(
    log: Callable[..., Any], callback: Any, args: Any, state: Any, *rest: Any, **context: Any
) -> Any:
    if (tracker := _tracker_of(callback)) is not None and context.get("logs"):
        with reporting(f"noting a log for {tracker.name}"):
            context["logs"] = tracker.on_log(state.global_step, context["logs"])
        if not context["logs"]:
            return None
    return log(callback, args, state, *rest, **context)
