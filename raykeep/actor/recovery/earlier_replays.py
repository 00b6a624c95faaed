"""Has a recovery start again in a new process, and tells that one what the last has found."""

import marshal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from raykeep.distributed.coordinator import Barrier, Coordinator
from raykeep.state.trees import Fingerprint
from raykeep.store.lease import Lease
from raykeep.util import disk
from raykeep.util.log import ignoring

_KEPT = 16
_MID_STEP_FAILED = "a copy from the middle of a step"
_WAIT_FOR_PEERS = 2.0  # seconds


@dataclass(frozen=True)
class EarlierReplays:
    """The file lasts for one launch, and so is no stored format. `restart` ends the process."""

    path: Path
    lease: Lease
    coordinator: Coordinator
    restart: Callable[[], object]

    def of(self, point: str) -> list[Fingerprint]:
        """Return the entries in which each replay that reached `point` has differed there."""
        return [entries for each, entries in self._all() if each == point]

    def trust_mid_step(self) -> bool:
        return not self.of(_MID_STEP_FAILED)

    def restart_from_a_step_end(self) -> None:
        self.restart_with({_MID_STEP_FAILED: {}}, 0.0)

    def restart_with(self, found: dict[str, Fingerprint], seconds: float) -> None:
        """Record what a replay of these seconds has found, and end the process."""
        self.lease.write(self.path, marshal.dumps([*self._all(), *found.items()][-_KEPT:]))
        # The other ranks restart too, so those that also differ must first have said how.
        name = f"replayed/{self.coordinator.exchanges}"
        self.coordinator.barrier(Barrier(name, _WAIT_FOR_PEERS + seconds / 10))
        self.restart()

    def _all(self) -> list[tuple[str, Fingerprint]]:
        with ignoring(FileNotFoundError):
            return list(marshal.loads(disk.read_bytes(self.path)))
        return []
