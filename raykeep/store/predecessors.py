"""Stores how far the runs got that had this folder before its present one.

A series of trainings shares one folder, and so one count of steps and one file of metrics.
"""

from dataclasses import dataclass
from pathlib import Path

from raykeep.store import documents
from raykeep.store.folder import RunFolder


@dataclass(frozen=True)
class Predecessors:
    step: int = 0  # how many they have finished
    metrics_bytes: int = 0  # that hold their rows, which the present run leaves as they are


def read_predecessors(folder: RunFolder) -> Predecessors:
    return documents.read(Predecessors, _path(folder)) or Predecessors()


def write_predecessors(folder: RunFolder, predecessors: Predecessors) -> None:
    documents.write(_path(folder), predecessors)


def _path(folder: RunFolder) -> Path:
    return folder.path / "predecessors.json"
