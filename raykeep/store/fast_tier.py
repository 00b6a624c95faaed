"""Describes what a node's fast tier holds, as its probe reports it."""

from dataclasses import dataclass
from typing import Any

from raykeep.util.memory import amount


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

    def as_reading(self) -> dict[str, Any]:
        """Return what a node's report has under `fast_tier`."""
        directories = (each.directory for each in self.files.values() if each.directory)
        return {
            "in_memory": self.in_memory,
            "on_disk": self.on_disk,
            "directory": next(directories, None),
            "actors": {label: vars(each) for label, each in self.files.items()},
            "reason": self.reason,
        }


def describe(reading: dict[str, Any]) -> str:
    """Say where a node's fast tier is and how large, from `Usage.as_reading`."""
    places = {"memory": reading["in_memory"], reading["directory"]: reading["on_disk"]}
    held = " and ".join(f"{amount(size)} in {place}" for place, size in places.items() if size)
    return "; ".join(filter(None, [f"the fast tier holds {held or 'nothing'}", reading["reason"]]))
