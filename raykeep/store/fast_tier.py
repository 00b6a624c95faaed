"""Describes what a node's fast tier holds, as its probe reports it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FileUsage:
    size: int  # the bytes that it takes up
    directory: str | None  # None in memory


@dataclass(frozen=True)
class Usage:
    files: dict[str, FileUsage]  # by actor or rank
    reason: str | None  # why it has given memory or disk up, or has not taken it

    @property
    def in_memory(self) -> int:
        return sum(each.size for each in self.files.values() if each.directory is None)

    @property
    def on_disk(self) -> int:
        return sum(each.size for each in self.files.values() if each.directory is not None)

    @property
    def directory(self) -> str | None:
        return next((each.directory for each in self.files.values() if each.directory), None)
