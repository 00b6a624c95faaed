"""Stores each node's memory over a launch in a file of bounded size, and its forecast."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from raykeep.store import documents
from raykeep.store.folder import RunFolder

MIB = 1 << 20
RECENT, OLDER = 120, 360  # rows

# The time, the node's use and each actor's, in MiB.
Row = tuple[float, int, dict[str, int]]


@dataclass(frozen=True)
class MemoryHistory:
    host: str
    limit: int
    ray_threshold: int | None
    rows: list[Row]


def thinned(rows: Sequence[Row]) -> list[Row]:
    """Keep the newest rows as they are, and of the others the peaks of equal spans of time."""
    if len(rows) <= RECENT + OLDER:
        return list(rows)
    older, span = rows[:-RECENT], 1
    # A power of two, so that a span that has been merged is never split.
    while len({when // span for when, _, _ in older}) > OLDER * 3 // 4:
        span *= 2
    merged: list[Row] = []
    for when, used, actors in older:
        if merged and merged[-1][0] // span == when // span:
            first, peak, peaks = merged[-1]
            higher = {name: size for name, size in actors.items() if size > peaks.get(name, -1)}
            merged[-1] = first, max(peak, used), peaks | higher
        else:
            merged.append((when, used, actors))
    return [*merged, *rows[-RECENT:]]


def history_path(folder: RunFolder, launch: int, node_id: str) -> Path:
    return folder.memory_histories / f"{launch}-{node_id[:16]}.json"


def read_history(path: Path) -> MemoryHistory | None:
    # It is written without waiting for the disk.
    return documents.read_if_sound(MemoryHistory, path, OSError)


@dataclass(frozen=True)
class Forecast:
    """The actors that grow steadily, as of the end of a step. Sizes are in bytes."""

    step: int = 0
    rates: dict[str, dict[str, int]] = field(default_factory=dict)  # a step, by node and actor
    rooms: dict[str, int] = field(default_factory=dict)  # by node, until the first kill


@dataclass(frozen=True)
class DriverRestart:
    """The last launch that ended for its driver's growth. The next one sees whether that helped."""

    launch: int
    gpu: str | None  # on which it grew, or None for host memory
    hoped_for: int  # the size below which it has

    @staticmethod
    def path(folder: RunFolder) -> Path:
        return folder.path / "driver_restart.json"
