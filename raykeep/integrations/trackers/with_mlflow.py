"""Logs the metrics and the config to one MLflow run."""

import re
import time
from collections.abc import Mapping
from typing import Any

from raykeep.integrations.trackers.base import Point, Tracker, require

_TAG = "raykeep.run_id"
_STATUSES = {"finished": "FINISHED", "failed": "FAILED"}
_LONGEST_NAME, _LONGEST_VALUE = 250, 500


class MLflow(Tracker):
    """Log to `experiment` at `tracking_uri`, or else at `MLFLOW_TRACKING_URI`."""

    own_process = True

    def __init__(
        self,
        experiment: str = "raykeep",
        *,
        tracking_uri: str | None = None,
        name: str | None = None,
    ) -> None:
        require("mlflow", "mlflow-skinny")
        self._experiment = experiment
        self._uri = tracking_uri
        self._name = name

    def open(self, status: Mapping[str, Any]) -> Mapping[str, float]:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        client = self._client = MlflowClient(self._uri)
        known = client.get_experiment_by_name(self._experiment)
        home = known.experiment_id if known else client.create_experiment(self._experiment)
        if found := client.search_runs([home], f"tags.`{_TAG}` = '{self.run.id}'", max_results=1):
            tracked = client.get_run(found[0].info.run_id)
            client.update_run(tracked.info.run_id, status="RUNNING")
        else:
            name = self._name or self.run.path.name
            tracked = client.create_run(home, tags={_TAG: self.run.id}, run_name=name)
        self._id = tracked.info.run_id
        # A parameter cannot change, so later values are tags.
        given = {_name(key): str(v)[:_LONGEST_VALUE] for key, v in self.run.config.items()}
        params = [Param(key, v) for key, v in given.items() if key not in tracked.data.params]
        tags = [
            RunTag(f"raykeep.change.{each['step']}", str(each["new"])[:_LONGEST_VALUE])
            for each in status["changes"]
        ]
        client.log_batch(self._id, params=params, tags=tags, synchronous=True)
        return dict(tracked.data.metrics)

    def write(self, points: list[Point]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [
            Metric(_name(key), value, now, step)
            for step, values in points
            for key, value in values.items()
        ]
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def close(self, state: str) -> None:
        self._client.set_terminated(self._id, _STATUSES.get(state, "KILLED"))


def _name(key: str) -> str:
    """Return a name that MLflow takes. It must also do as a relative path."""
    parts = re.sub(r"[^\w\-. /]", "_", key)[:_LONGEST_NAME].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)
