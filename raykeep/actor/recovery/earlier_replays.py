"""Has a recovery start again in a new process, and tells that one what the last has found."""

import marshal

from raykeep.actor.process.actor_context import ActorContext
from raykeep.distributed.coordinator import Barrier
from raykeep.state.trees import Fingerprint
from raykeep.store.folder import file_name
from raykeep.util import disk
from raykeep.util.log import ignoring

_KEPT = 16
_MID_STEP_FAILED = "a copy from the middle of a step"
_WAIT_FOR_PEERS = 2.0  # seconds


class EarlierReplays:
    """Its file lasts for one launch, and so is no stored format."""

    def __init__(self, context: ActorContext) -> None:
        self._context = context
        name = f"{file_name(context.identity.label)}.replays"
        self._path = context.launch.watch.path / name

    def of(self, point: str) -> list[Fingerprint]:
        """Return the entries in which each replay that reached `point` has differed there."""
        return [entries for each, entries in self._all() if each == point]

    def trust_mid_step(self) -> bool:
        return not self.of(_MID_STEP_FAILED)

    def restart_from_a_step_end(self) -> None:
        self.restart_with({_MID_STEP_FAILED: {}}, 0.0)

    def restart_with(self, found: dict[str, Fingerprint], seconds: float) -> None:
        """Record what a replay of these seconds has found, and end the process."""
        context = self._context
        context.lease.write(self._path, marshal.dumps([*self._all(), *found.items()][-_KEPT:]))
        # The other ranks restart too, so those that also differ must first have said how.
        name = f"replayed/{context.coordinator.exchanges}"
        context.coordinator.barrier(Barrier(name, _WAIT_FOR_PEERS + seconds / 10))
        context.watchdog.exit_as_planned()

    def _all(self) -> list[tuple[str, Fingerprint]]:
        with ignoring(FileNotFoundError):
            return list(marshal.loads(disk.read_bytes(self._path)))
        return []
