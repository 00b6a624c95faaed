"""Has verl's W&B, MLflow and TensorBoard loggers continue one tracked run through restarts."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

from raykeep.integrations.tracked_runs import (
    Backend,
    Record,
    Redone,
    WandB,
    forget_from,
    in_mlflow,
    log_new_params,
    own_board,
)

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
        record = cache(partial(Record, folder))
        backends = [kind(record()) for kind in kinds]
        with ExitStack() as stack:
            for each in backends:
                stack.enter_context(each.opening(project_name, experiment_name))
            init(self, project_name, experiment_name, default_backend, *args, **kwargs)
        for each in backends:
            if each.name in self.logger:  # verl goes on without an MLflow that it cannot reach
                self.logger[each.name] = each.around(self.logger[each.name])

    Tracking.__init__ = open_continued


class _MLflow(Backend):
    name = "mlflow"

    @contextmanager
    def opening(self, project: str, experiment: str) -> Iterator[None]:
        import mlflow

        start_run, tag = mlflow.start_run, {_TAG: self._record.id}
        log_params = partial(log_new_params, mlflow.log_params)

        def resume(**options: Any) -> Any:
            if options.get("run_id"):
                return start_run(**options)
            query = f"tags.`{_TAG}` = '{self._record.id}'"
            found = mlflow.MlflowClient().search_runs([options["experiment_id"]], query)
            return start_run(found[0].info.run_id) if found else start_run(**options, tags=tag)

        with patch.multiple(mlflow, start_run=resume, log_params=log_params):
            yield

    def around(self, logger: Any) -> Any:
        held = int(in_mlflow().metrics.get("training/global_step", -1))
        self._redone = Redone(self._record, self.name, held)
        return super().around(logger)

    def log(self, data: Mapping[str, Any], step: int) -> None:
        values = self._redone.renamed(data, step)
        self._logger.log(values, step)
        self._record.add(self.name, step=step, redone=self._redone.count)


class _TensorBoard(Backend):
    name = "tensorboard"
    _has_begun = False

    @contextmanager
    def opening(self, project: str, experiment: str) -> Iterator[None]:
        """A folder that another run has written, such as a fork's origin, is left to that one."""
        default = f"tensorboard_log/{project}/{experiment}"
        given = Path(os.environ.get("TENSORBOARD_DIR", default)).absolute()
        if (folder := own_board(given, self._record)) != given:
            os.environ["TENSORBOARD_DIR"] = str(folder)  # for verl's tables of samples too
        yield

    def log(self, data: Mapping[str, Any], step: int) -> None:
        writer = self._logger.writer
        if not self._has_begun:
            self._has_begun = True
            forget_from(step, writer)
        self._logger.log(data, step)
        writer.flush()


_BACKENDS: dict[str, type[Backend]] = {
    "wandb": WandB,
    "tracking": WandB,
    "mlflow": _MLflow,
    "tensorboard": _TensorBoard,
}
