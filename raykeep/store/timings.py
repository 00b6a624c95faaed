"""Stores when each step and each save happened, for the panel and the cost of an incident.

A resume needs none of it, so nothing waits for the disk. It is kept apart from `metrics.jsonl`,
which is the same for every run of a config.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raykeep.errors import RaykeepError
from raykeep.store import documents
from raykeep.store.folder import History, RunFolder
from raykeep.store.lease import Lease
from raykeep.util import jsonl
from raykeep.util.formats import Format
from raykeep.util.log import ignoring

SAVES_KEPT = 50
STEP_TIMES: Format[dict[str, Any]] = Format()  # an upgrade takes one row


def add_step_time(folder: RunFolder, launch: int, step: int, began: float, ended: float) -> None:
    times = {"began": round(began, 3), "ended": round(ended, 3)}
    row = {"version": STEP_TIMES.version, "launch": launch, "step": step, **times}
    with ignoring(OSError):
        jsonl.append(folder.step_times, [row])


def read_step_times(folder: RunFolder) -> dict[int, tuple[float, float]]:
    """Return when each step last began and ended. A torn row is left out."""
    times = {}
    with ignoring(OSError), folder.step_times.open("rb") as file:
        for line in file:
            with ignoring(ValueError, KeyError, RaykeepError):
                stored = json.loads(line)
                row = STEP_TIMES.upgrade(stored, stored.get("version"), folder.step_times)
                times[row["step"]] = row["began"], row["ended"]
    return times


def first_step_began(folder: RunFolder) -> float | None:
    with ignoring(OSError, ValueError, KeyError), folder.step_times.open("rb") as file:
        return float(json.loads(file.readline())["began"])
    return None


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
    seconds_to_begin: float = 0.0  # in which the state was listed, before `time`


@dataclass(frozen=True)
class SaveHistory:
    actor: str
    recent: list[SaveStats] = field(default_factory=list)
    count: int = 0
    held_seconds: float = 0.0  # of all


def read_saves(path: Path) -> SaveHistory | None:
    return documents.read_if_sound(SaveHistory, path, OSError)


def add_save(history: History, lease: Lease, actor: str, save: SaveStats) -> None:
    with ignoring(OSError, RaykeepError):
        old = read_saves(history.saves) or SaveHistory(actor)
        held = round(old.held_seconds + save.held_seconds, 3)
        new = SaveHistory(actor, [*old.recent, save][-SAVES_KEPT:], old.count + 1, held)
        lease.write(history.saves, documents.encode(new), durable=False)
