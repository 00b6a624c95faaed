"""Stores the nodes and GPUs that a run keeps off, so that its next launch does too."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from raykeep.store import documents
from raykeep.store.folder import RunFolder

REMEMBERED_SECONDS = 24 * 3600.0  # after which a node may have been mended


@dataclass(frozen=True)
class BadPlace:
    node: str  # its host name and address
    gpu: str | None  # None for the whole node
    reason: str
    time: float  # of the last fault
    resources: tuple[str, ...] = ()  # that the run asks for there

    def covers(self, node: str | None, gpus: Collection[str]) -> bool:
        return node == self.node and (self.gpu is None or self.gpu in gpus)

    def __str__(self) -> str:
        return f"the node {self.node}" if self.gpu is None else f"GPU {self.gpu} of {self.node}"


@dataclass(frozen=True)
class Avoided:
    places: list[BadPlace] = field(default_factory=list)
    ended_launch: int | None = None  # which has ended so that the next can be placed elsewhere


def read_avoided(folder: RunFolder) -> Avoided:
    """A damaged file counts as empty, since the next faults would tell the same."""
    stored = documents.read_if_sound(Avoided, folder.bad_nodes) or Avoided()
    recent = [each for each in stored.places if time.time() - each.time < REMEMBERED_SECONDS]
    return replace(stored, places=recent)
