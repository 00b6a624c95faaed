"""Keeps the last result beside a run that goes on, and reports a chosen metric that never comes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raykeep.driver.hooks.base import Loop, RunHook
from raykeep.driver.launch.claim import Claim
from raykeep.history import snapshot_files
from raykeep.options import Divergence, Snapshots
from raykeep.store.metrics import number
from raykeep.util.log import reporting

_STEPS_TO_WAIT = 50  # as one such as a held-out score is not logged at every step


class PreviousModel(RunHook):
    """Links `model/` to `previous-model/` before more steps, whose result may be worse."""

    def __init__(self, claim: Claim) -> None:
        self._claim = claim

    def on_loop_start(self, loop: Loop) -> None:
        folder, lease = self._claim.folder, self._claim.lease
        path = folder.path / "previous-model"
        is_the_base = path in {
            Path(each).expanduser().resolve() for each in self._claim.info.base_models()
        }
        if loop.first < loop.total and folder.model.is_dir() and not is_the_base:
            with reporting("keeping the previous model"):
                draft = lease.scratch("model")
                snapshot_files.link(folder.model, draft, snapshot_files.files_in(folder.model))
                lease.remove(path)
                lease.put(draft, path)


class MissingMetrics(RunHook):
    def __init__(self, claim: Claim, snapshots: Snapshots, divergence: Divergence) -> None:
        self._claim = claim
        wanted = {"snapshots.best": snapshots.best, "divergence.collapse": divergence.collapse}
        self._missing = {option: name for option, name in wanted.items() if name is not None}

    def after_step(self, loop: Loop, finished: int, row: Mapping[str, Any]) -> None:
        self._missing = {k: n for k, n in self._missing.items() if number(row.get(n)) is None}
        if finished == min(loop.first + _STEPS_TO_WAIT, loop.total):
            logged = ", ".join([key for key, v in row.items() if number(v) is not None][:20])
            for option, name in self._missing.items():
                text = (
                    f"{option} is {name!r}, and no step of this launch has logged a number by "
                    f"that name; the last has {logged or 'none'}"
                )
                self._claim.warn("snapshot", finished, text)
