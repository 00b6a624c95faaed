"""Computes what the panel shows of launched trainings at the levels Steps and Checkpoints."""

from pathlib import Path
from typing import Any

from raykeep.panel.steps import Curves, Times
from raykeep.redaction.hiding import redact
from raykeep.store.folder import RunFolder
from raykeep.store.incidents import Incident
from raykeep.store.launching import STARTING, read_trainings
from raykeep.store.states import RunState


class Trainings:
    """`curves`, `times` and `config` are those of the one that `status` has chosen."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = self._shown = folder
        self._all: dict[int, Curves] = {}
        self.curves, self.times = Curves(folder), Times(folder)
        self.config: dict[str, Any] = {}
        self._stored_config: dict[str, Any] = {}

    def other_curves(self) -> dict[str, tuple[Curves, str]]:
        """Return the other trainings' metrics, by names that say whose they are."""
        others = ((number, each) for number, each in self._all.items() if each is not self.curves)
        return {f"training {n}: {name}": (each, name) for n, each in others for name in each.names}

    def summary(self, status: dict[str, Any], incidents: list[Incident]) -> dict[str, Any]:
        """Return the figures that take the place of those from the job's output."""
        number, trainings = status["training"], status["trainings"]
        self._catch_up(trainings, number)
        record, supervisor = read_trainings(self._folder)[number - 1], status["supervisor"]
        if record.config != self._stored_config:
            self._stored_config, self.config = record.config, redact(record.config)
        attempt, restarts = supervisor["attempt"], supervisor["restarts"]
        is_starting = record.attempt < attempt or (
            record.doing in (None, STARTING) and not record.is_finished
        )
        has_died = any(each.launch == attempt for each in incidents)
        is_back = record.attempt >= attempt and not has_died
        running, has_metrics = status["state"] == RunState.RUNNING, self._shown.metrics.exists()
        shown = {"number": number, "of": len(trainings), "has_metrics": has_metrics}
        summary = {
            "training": trainings[number - 1] | shown,
            "steps": status["steps"],
            "phase": "starting" if is_starting else None,
            "recovering": running and not is_back and bool(restarts or has_died),
            "useful_share": None,  # as the time of the saves is not recorded
        }
        if has_metrics:  # otherwise the output is all that tells the pace
            pace, left = self.times.pace(), (status["steps"] or 0) - status["step"]
            is_stepping = record.attempt in self.times.launches
            summary |= {
                "step_seconds": pace,
                "seconds_left": pace * left if running and pace and left > 0 else None,
                "last_step_at": self.times.last_ended(),
                "longest_step": max(self.times.recent_seconds()) if is_stepping else None,
            }
        return summary

    def _catch_up(self, trainings: list[dict[str, Any]], number: int) -> None:
        folders = [RunFolder(Path(each["path"])) for each in trainings]
        for n, folder in enumerate(folders, 1):
            if n not in self._all or self._all[n].rows.is_replaced():  # as lost steps are dropped
                self._all[n] = Curves(folder)
            self._all[n].catch_up(None)
        if folders[number - 1] != self._shown or self.times.rows.is_replaced():
            self.times = Times(folders[number - 1])
        self._shown, self.curves = folders[number - 1], self._all[number]
        self.times.catch_up()
