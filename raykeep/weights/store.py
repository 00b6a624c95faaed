"""Writes an actor's published versions to the run folder."""

from pathlib import Path
from typing import Any

from raykeep.checkpoint.joint import RankPart
from raykeep.context import Launch
from raykeep.distributed.coordinator import Coordinator
from raykeep.distributed.identity import ActorIdentity
from raykeep.store.folder import file_name
from raykeep.store.lease import Lease
from raykeep.store.mark import finished_steps
from raykeep.util import disk
from raykeep.util.log import ignoring
from raykeep.weights.sender import FolderSender
from raykeep.weights.versions import Version


class VersionStore:
    """Versions are numbered in the order of publishing. A sharded one is named for the group."""

    def __init__(
        self,
        launch: Launch,
        identity: ActorIdentity,
        lease: Lease,
        coordinator: Coordinator,
        *,
        rehearsal: bool,
    ) -> None:
        self._launch = launch
        self._lease = lease
        self._coordinator = coordinator
        self._rehearsal = rehearsal
        # No journal will be there to publish a rehearsal's version again after a power cut.
        self._sender = FolderSender(
            launch.folder.versions, launch.folder.retired, launch.budget, lease, rehearsal
        )
        infix = f".r{launch.number}." if rehearsal else "."
        self._own, self._joint = (
            file_name(name) + infix for name in (identity.actor, identity.name)
        )

    @disk.retried
    def _paths(self, prefix: str) -> dict[int, Path]:
        """Return the stored versions, by number."""
        found = self._launch.folder.versions.glob(f"{prefix}*")
        numbers = ((path.name.removeprefix(prefix), path) for path in found)
        return {int(number): path for number, path in numbers if number.isdigit()}

    def newest(self) -> list[Path]:
        stored = (self._paths(prefix) for prefix in {self._own, self._joint})
        return [paths[max(paths)] for paths in stored if paths]

    def has(self, name: str) -> bool:
        return disk.exists(self._launch.folder.versions / name)

    def size(self, name: str) -> int:
        """Return the bytes of any actor's version, with the files that it shares with others."""
        with ignoring(FileNotFoundError):
            files = (self._launch.folder.versions / name).rglob("*")
            return sum(path.stat().st_size for path in files if path.is_file())
        return 0

    def publish(
        self, state: Any, dtype: str | None, number: int, position: int, *, needed: bool = True
    ) -> Version:
        """Store a version. `position` is the publishing call's in the journal, and dates it.

        A replay writes only what is still `needed`, but a peer may be making the call live.
        """
        launch, name = self._launch, f"{self._own}{number}"
        if needed or self._coordinator.size:
            from raykeep.checkpoint.tree import Flattened

            flat = Flattened(state, shards=self._coordinator.size > 0, dtype=dtype)
            coordinator, prefix = (
                (self._coordinator, self._joint) if flat.placed else (Coordinator(), self._own)
            )
            path = launch.folder.versions / f"{prefix}{number}"

            def decide() -> tuple[str, bool, str | None]:
                stored = self._paths(prefix)
                before = max((each for each in stored if each < number), default=None)
                # It exists if this call is being run again, and someone may be reading it by now.
                write = needed and not disk.exists(path)
                return path.name, write, None if before is None else stored[before].name

            name, write, previous = coordinator.on_rank_zero(decide)
            if write:
                step = finished_steps(launch.folder) + 1
                notes = {"position": -1 if self._rehearsal else position, "step": step}
                part = RankPart(flat.sources, flat.placed, flat.layout())
                self._sender.send(name, previous, part, coordinator, notes | {"dtype": dtype})
        return Version(name, str(launch.folder.versions), launch.budget)

    def drop_from(self, number: int, *, joint: bool = False) -> None:
        """Remove what was published by calls that are not in the journal.

        Another rank may have handed out a joint one, unless the call was abandoned.
        """
        for each, path in self._paths(self._joint if joint else self._own).items():
            if each >= number:
                self._lease.remove(path)

    def make_durable(self, below: int) -> None:
        """Sync the versions before number `below`. After a checkpoint no replay rewrites them."""
        for prefix in {self._own} if self._coordinator.rank else {self._own, self._joint}:
            for number, path in self._paths(prefix).items():
                with ignoring(FileNotFoundError):  # the driver has just removed it
                    for each in [*path.rglob("*"), path, path.parent] if number < below else []:
                        disk.sync(each)
