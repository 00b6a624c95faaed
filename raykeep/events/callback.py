"""Defines `Callback`, and the view of the run that it is given."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from raykeep.redaction.hiding import redact
from raykeep.store.folder import RunFolder, RunInfo
from raykeep.store.mark import mark_to_show
from raykeep.store.states import RunState
from raykeep.store.status import read_status
from raykeep.util.log import ignoring


class RunView:
    """Reads a run from its folder. What looks like a credential is hidden."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._place = 0, 0  # a step, and the offset of its row

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def id(self) -> str:
        """It stays the same through deaths, rollbacks and new machines. A fork has another."""
        return self._info().id

    @property
    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = redact(self._info().config)
        return config

    def status(self) -> dict[str, Any]:
        """Return what `raykeep status --json` prints."""
        status: dict[str, Any] = redact(read_status(self._folder))
        return status

    def rows(self, first: int = 0) -> Iterator[dict[str, Any]]:
        """Yield the metrics of the finished steps from `first` on, each with its `step`."""
        mark = mark_to_show(self._folder)
        if mark is None or first >= mark.step:
            return
        with self._folder.metrics.open("rb") as file:
            file.seek(self._place[1] if self._place[0] <= first else 0)
            while file.tell() < mark.metrics_bytes and (line := file.readline()):
                row = None
                with ignoring(ValueError):  # a full disk has torn it
                    row = json.loads(line)
                if row is not None and row["step"] >= first:
                    self._place = row["step"] + 1, file.tell()
                    yield row

    def _info(self) -> RunInfo:
        return self._folder.read_info() or RunInfo(0, RunState.RUNNING, 0)


class Callback:
    """Subclass it, and give an instance to `raykeep.start`.

    Its methods are called in order on a thread of its own, a moment after each event. One that
    raises or hangs is reported, and the run goes on. With `own_process` it is pickled to a process
    that outlives the driver, and so cannot touch the driver's state or random generators.
    """

    own_process: ClassVar[bool] = False

    def on_start(self, run: RunView) -> None:
        """A launch has taken the run folder."""

    def on_resume(self, step: int) -> None:
        """The run has been restored, with `step` steps finished."""

    def on_step(self, step: int, metrics: dict[str, Any]) -> None:
        """The step with this number is committed."""

    def on_incident(self, incident: dict[str, Any]) -> None:
        """A process has died, and its cause is known. Its recovery may still be under way."""

    def on_warning(self, warning: dict[str, Any]) -> None:
        """A warning has been recorded."""

    def on_end(self, status: dict[str, Any]) -> None:
        """The launch has ended, in any way. `status` is as `raykeep status --json` prints it."""
