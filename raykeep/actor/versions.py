"""Published weights: written once to the run folder, and passed between actors by name."""

import shutil
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from raykeep import disk
from raykeep.actor import launch, scope
from raykeep.checkpoint.commit import Plan
from raykeep.checkpoint.errors import Damaged
from raykeep.checkpoint.reader import Checkpoint
from raykeep.errors import RaykeepError
from raykeep.store.folder import file_name
from raykeep.store.mark import finished_steps

_alive: "weakref.WeakValueDictionary[int, Version]" = weakref.WeakValueDictionary()


class Version:
    """The name of a state that `raykeep.publish` stored. Small enough to pass and to journal."""

    def __init__(self, name: str, _folder: str, _budget: int) -> None:
        here = launch.current
        self.name = name
        self._folder = str(here.folder.versions) if here else _folder
        self._budget = here.budget if here else _budget
        _alive[id(self)] = self

    def load(self, state: Any) -> Any:
        """Load the published state into `state`, in place, as `checkpoint.load` does."""
        from raykeep.checkpoint import load

        path = Path(self._folder, self.name)
        if not path.exists():
            raise RaykeepError(
                f"version {self.name} is no longer stored; "
                "publish with a larger `keep` if it is used this long after"
            )
        if (running := scope.current()) is not None:
            running.loaded.add(self.name)
        return load(state, path, self._budget)

    def __reduce__(self) -> tuple[Any, ...]:
        return Version, (self.name, self._folder, self._budget)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Version) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"Version({self.name!r})"


def publish(state: Any, keep: int = 2) -> Version:
    """Store `state` (a model, say) for other actors to load. Does not wait for the disk.

    Call it in a method that is not read-only. The version stays while a journal, the driver or
    an actor refers to it, and while it is among the last `keep` that this actor published.
    """
    running = scope.current()
    if running is None or running.publish is None:
        raise RaykeepError("raykeep.publish works only in a KeptActor method that is not @readonly")
    if keep < 1:
        raise RaykeepError(f"keep must be at least 1, not {keep}")
    version: Version = running.publish(state, keep)
    return version


def held_in_this_process() -> set[str]:
    return {version.name for ref in _alive.valuerefs() if (version := ref()) is not None}


def stored_names(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("[!.]*")}


def remove(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        shutil.rmtree(folder / name, ignore_errors=True)


def unusable(folder: Path, names: Iterable[str], budget: int) -> set[str]:
    """Those that a power cut has damaged or taken."""
    bad = set()
    for name in names:
        try:
            Checkpoint(folder / name).verify(budget)
        except Damaged:
            bad.add(name)
    return bad


class Shelf:
    """One actor's versions, numbered in the order in which it published them."""

    def __init__(self, here: launch.Launch, actor: str, *, rehearsal: bool) -> None:
        self._launch = here
        self._prefix = f"{file_name(actor)}." + (f"r{here.number}." if rehearsal else "")
        self._rehearsal = rehearsal

    def name(self, number: int) -> str:
        return f"{self._prefix}{number}"

    def version(self, name: str) -> Version:
        return Version(name, str(self._launch.folder.versions), self._launch.budget)

    def paths(self) -> dict[int, Path]:
        """The stored ones, by number."""
        found = self._launch.folder.versions.glob(f"{self._prefix}*")
        numbers = ((path.name.removeprefix(self._prefix), path) for path in found)
        return {int(number): path for number, path in numbers if number.isdigit()}

    def newest(self) -> list[Path]:
        return [path for _, path in sorted(self.paths().items())[-1:]]

    def store(self, name: str, state: Any, position: int) -> None:
        """`position` is the publishing call's in the journal. With the step, it dates an export."""
        from raykeep.checkpoint.nested import write_state

        path = self._launch.folder.versions / name
        # It exists if this call is being run again, and someone may be reading it by now.
        if not path.exists():
            # No journal will be there to publish a rehearsal's version again after a power cut.
            plan = Plan(reuse=self.newest(), durable=self._rehearsal)
            step = finished_steps(self._launch.folder) + 1
            position = -1 if self._rehearsal else position
            write_state(state, path, self._launch.budget, plan, position=position, step=step)

    def drop_from(self, number: int) -> None:
        """Remove what was published by calls that are not in the journal."""
        names = [path.name for n, path in self.paths().items() if n >= number]
        remove(self._launch.folder.versions, names)

    def make_durable(self, below: int) -> None:
        """For a checkpoint, from which replay can no longer publish these again."""
        for number, path in self.paths().items():
            with suppress(FileNotFoundError):  # the driver has just removed it
                for each in [*path.iterdir(), path, path.parent] if number < below else []:
                    disk.sync(each)
