"""Versions the stored formats: a reader upgrades an older one and refuses a newer one."""

from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from raykeep.errors import RaykeepError

T = TypeVar("T")


class Format(Generic[T]):
    """One stored format, given by what each version after the first has changed.

    That is a function that upgrades from the version before, or else, if today's code reads that
    version as it is, a few words on what is new. An upgrade never rewrites the file.
    """

    def __init__(
        self, *upgrades: Callable[[T], T] | str, error: type[Exception] = RaykeepError
    ) -> None:
        self._upgrades = upgrades
        self._error = error
        self.version = len(upgrades) + 1

    def check(self, found: object, path: Path) -> int:
        """Return the version that was found in `path`, or raise if this release cannot read it."""
        if not isinstance(found, int) or not 1 <= found <= self.version:
            known = f"versions 1 to {self.version}" if self._upgrades else "version 1"
            raise self._error(
                f"{path} has format version {found!r}, and this raykeep reads {known}; "
                "open it with the release that wrote it, or a later one"
            )
        return found

    def upgrade(self, stored: T, found: object, path: Path) -> T:
        for step in self._upgrades[self.check(found, path) - 1 :]:
            stored = stored if isinstance(step, str) else step(stored)
        return stored
