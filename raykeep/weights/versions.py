"""Defines `publish` and `Version`: weights are written once, and passed on by name."""

import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raykeep import context
from raykeep.calls import scope
from raykeep.calls.serialization import VersionRef
from raykeep.checkpoint.errors import Damaged, Unreadable
from raykeep.checkpoint.model_folder import exported_dtype
from raykeep.checkpoint.reader import Checkpoint
from raykeep.errors import RaykeepError
from raykeep.store.folder import RunFolder
from raykeep.util import disk
from raykeep.util.log import ignored

if TYPE_CHECKING:
    from torch import Tensor

Changes = Iterator[tuple[str, "Tensor", "Tensor"]]  # a name, flat positions, and their new values
_alive: "weakref.WeakValueDictionary[int, Version]" = weakref.WeakValueDictionary()


class Version(VersionRef):
    """The name of a state that `raykeep.publish` stored. Small enough to pass and to journal."""

    def __init__(self, name: str, _folder: str, _budget: int) -> None:
        launch = context.current_launch()
        self.name = name
        self._folder = str(launch.folder.versions) if launch else _folder
        self._budget = launch.budget if launch else _budget
        _alive[id(self)] = self

    def load(self, state: Any) -> Any:
        """Load the published state into `state`, in place, as `checkpoint.load` does.

        Where `state` holds the version before, only what has changed is read.
        """
        from raykeep.checkpoint import load

        return load(state, self._use(), self._budget)

    def checksum(self) -> str:
        """Return a hash of its tensors, for a later version's `changes`."""
        from raykeep.checkpoint import delta

        return delta.content_checksum(Checkpoint(self._use()).manifest)

    def changes(self, since: str) -> Changes | None:
        """Return each tensor's name, with the flat positions that have changed and their values.

        It is for a reader that lays the weights out in its own way. `since` is the `checksum` of
        the version that it holds. None unless this one is stored as a patch to that.
        """
        from raykeep.checkpoint import delta

        manifest = (checkpoint := Checkpoint(self._use())).manifest
        if manifest.layout.get("follows") != since or not delta.is_delta(manifest):
            return None
        return delta.last_changes(checkpoint)

    def _use(self) -> Path:
        """Note that the running call reads it, and return its folder."""
        if (running := scope.current()) is not None:
            running.loaded.add(self.name)
        if not disk.exists(path := Path(self._folder, self.name)):
            raise Damaged(
                f"version {self.name} is no longer stored; "
                "publish with a larger `keep` if it is used this long after"
            )
        return path

    def __reduce__(self) -> tuple[Any, ...]:
        return Version, (self.name, self._folder, self._budget)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Version) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"Version({self.name!r})"


def publish(state: Any, keep: int = 2, *, dtype: object = None) -> Version:
    """Store `state` (a model, say) for other actors to load. Does not wait for the disk.

    Floating-point weights are cast to `dtype`. If few have changed since the last version, only
    those are written.

    Call it in a method that is not read-only. The version stays while a journal, the driver or
    an actor refers to it, and while it is among the last `keep` that this actor published.
    If the state is sharded, every rank of the group calls this and gets the same version.
    """
    running = scope.current()
    if running is None or running.publish is None:
        raise RaykeepError("raykeep.publish works only in a KeptActor method that is not @readonly")
    if keep < 1:
        raise RaykeepError(f"keep must be at least 1, not {keep}")
    name = None if dtype is None else exported_dtype("float32", dtype)
    version: Version = running.publish(state, keep, name)
    return version


def held_in_this_process() -> set[str]:
    """Name the versions that some variable here still refers to."""
    return {version.name for ref in _alive.valuerefs() if (version := ref()) is not None}


def names_in(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("[!.]*")}


def remove(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        disk.remove_tree(folder / name)


def retire(folder: RunFolder, names: Iterable[str]) -> None:
    """Move versions aside, for their publisher's next `publish` or the next step to delete.

    A virtual machine may return free pages to its host within seconds, and writing to those is
    several times slower than writing to pages that were freed just now.
    """
    disk.remove_tree(folder.retired)
    for name in names:
        try:
            folder.retired.mkdir(exist_ok=True)
            (folder.versions / name).rename(folder.retired / name)
        except OSError as error:
            ignored(error)
            remove(folder.versions, [name])


def unusable(folder: Path, names: Iterable[str], budget: int) -> set[str]:
    """Return those of the versions that a power cut has damaged or taken."""
    bad = set()
    for name in names:
        try:
            Checkpoint(folder / name).verify(budget)
        except Unreadable:
            raise
        except Damaged as error:
            ignored(error)
            bad.add(name)
    return bad
