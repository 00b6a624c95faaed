"""When each step and each save happened. A resume needs none of it, so nothing waits for the disk.

It is kept apart from `metrics.jsonl`, which is the same for every run of a config.
"""

import json
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raykeep.errors import RaykeepError
from raykeep.formats import Format
from raykeep.store import documents
from raykeep.store.folder import History, RunFolder
from raykeep.store.lease import Lease

SAVES_KEPT = 50
STEP_TIMES: Format[dict[str, Any]] = Format()  # an upgrade takes one row


class StepClock:
    def __init__(self, folder: RunFolder, launch: int) -> None:
        self._path = folder.step_times
        self._launch = launch
        self._began = time.time()
        self._lead = "\n"  # in case a kill has torn the last row

    def finished(self, step: int) -> None:
        began, self._began = self._began, time.time()
        times = {"began": round(began, 3), "ended": round(self._began, 3)}
        row = {"version": STEP_TIMES.version, "launch": self._launch, "step": step, **times}
        with suppress(OSError), self._path.open("a") as file:
            file.write(f"{self._lead * bool(file.tell())}{json.dumps(row)}\n")
            self._lead = ""


@dataclass(frozen=True)
class SaveStats:
    time: float  # of its start
    step: int
    position: int
    seconds: float
    held_seconds: float  # for which a call waited for it
    size: int
    # Of the process; of a group, its first rank's.
    memory_before: int
    peak_memory: int


@dataclass(frozen=True)
class SaveHistory:
    actor: str
    recent: list[SaveStats] = field(default_factory=list)
    count: int = 0
    held_seconds: float = 0.0  # of all

    def __post_init__(self) -> None:
        self.recent[:] = [
            SaveStats(**each) if isinstance(each, dict) else each for each in self.recent
        ]


def read_saves(path: Path) -> SaveHistory | None:
    with suppress(OSError, documents.UnreadableFile):
        return documents.read(SaveHistory, path)
    return None


def add_save(history: History, lease: Lease, actor: str, save: SaveStats) -> None:
    with suppress(OSError, RaykeepError):
        old = read_saves(history.saves) or SaveHistory(actor)
        held = round(old.held_seconds + save.held_seconds, 3)
        new = SaveHistory(actor, [*old.recent, save][-SAVES_KEPT:], old.count + 1, held)
        lease.write(history.saves, documents.encode(new), durable=False)
