"""Keeps how an actor's replays have differed from the record, for its next process to compare."""

import marshal
from dataclasses import dataclass
from pathlib import Path

from raykeep import disk
from raykeep.log import ignoring
from raykeep.state.trees import Fingerprint
from raykeep.store.lease import Lease

_KEPT = 16


@dataclass(frozen=True)
class EarlierReplays:
    """The file lasts for one launch, and so is no stored format."""

    path: Path
    lease: Lease

    def of(self, point: str) -> list[Fingerprint]:
        """Return the entries in which each replay that reached `point` has differed there."""
        return [entries for each, entries in self._all() if each == point]

    def add(self, found: dict[str, Fingerprint]) -> None:
        self.lease.write(self.path, marshal.dumps([*self._all(), *found.items()][-_KEPT:]))

    def _all(self) -> list[tuple[str, Fingerprint]]:
        with ignoring(FileNotFoundError):
            return list(marshal.loads(disk.read_bytes(self.path)))
        return []
