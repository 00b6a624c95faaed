"""Logs the metrics and the config to one Weights & Biases run."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raykeep.integrations.trackers.base import ROLLBACKS, STEPS, Point, Tracker, require

_AXIS = "step"  # W&B's own counts the calls of `log`, and can never go back


class WandB(Tracker):
    """Log to `project`. `options` are for `wandb.init`, whose environment variables apply too."""

    own_process = True

    def __init__(self, project: str | None = None, **options: Any) -> None:
        require("wandb", "wandb")
        self._options = options if project is None else options | {"project": project}
        self._tracked: Any = None

    def open(self, status: Mapping[str, Any]) -> Mapping[str, float]:
        import wandb

        self.close("")
        own = {"id": self.run.id, "name": self.run.path.name, "dir": str(self.run.path)}
        # This process has nothing of the job's to record.
        settings = {"console": "off", "silent": True, "disable_code": True}
        tracked = self._tracked = wandb.init(
            **{"resume": "allow", "settings": settings, **own, **self._options}
        )
        tracked.config.update(self.run.config, allow_val_change=True)
        tracked.define_metric(_AXIS)
        tracked.define_metric("*", step_metric=_AXIS)
        if tracked.offline:
            _remove_earlier_launches(Path(tracked.dir).parent, tracked.id)
            return {}
        keys = STEPS, ROLLBACKS, f"redone-{len(status['rollbacks'])}/{STEPS}"
        return {key: tracked.summary.get(key, 0) for key in keys}

    def write(self, points: list[Point]) -> None:
        for step, values in points:
            self._tracked.log({**values, _AXIS: step})

    def close(self, state: str) -> None:
        tracked, self._tracked = self._tracked, None
        if tracked is not None:
            tracked.finish(exit_code=0 if state in ("finished", "stopped") else 1)


def _remove_earlier_launches(own: Path, run_id: str) -> None:
    """Offline, W&B cannot resume. So each launch writes the whole run, for one `wandb sync`."""
    for path in own.parent.glob(f"offline-run-*-{run_id}"):
        if path.name != own.name:
            shutil.rmtree(path)
