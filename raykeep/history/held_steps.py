"""Finds the steps whose states a launched training at the level Steps really has.

Its record cannot say that: the supervisor saves once more after the ranks have ended, and the
fast tier does not outlive the supervisor.
"""

from functools import lru_cache
from pathlib import Path
from typing import Any

from raykeep.checkpoint.manifest import read_manifest
from raykeep.errors import RaykeepError
from raykeep.store.launching import STEPS
from raykeep.util.log import ignoring


def add_held_steps(status: dict[str, Any]) -> None:
    """Give each such training its `durable` step, and have `saved` count only copies that exist."""
    tier = (status["supervisor"] or {}).get("fast_tier") or {"actors": ()}
    for number, each in enumerate(status["trainings"], 1):
        if each["level"] == STEPS:
            has_copies = any(label.startswith(f"training {number} ") for label in tier["actors"])
            each["durable"], each["checkpoint"] = _newest(Path(each["path"]), each["checkpoint"])
            each["saved"] = max(each["saved"] * has_copies, each["durable"] or 0)


def checkpoints_in(run: Path) -> list[Path]:
    """Return each node's part of each of a training's durable states, the oldest first."""
    return sorted(path for path in run.glob("states/*/ranks-*") if path.name[6:].isdecimal())


def _newest(run: Path, agreed: str | None) -> tuple[int | None, str | None]:
    """Other nodes' parts may be on their own disks, but the ranks have `agreed` on one state."""
    found: tuple[int | None, str | None] = None, None
    ranks: dict[tuple[Any, ...], int] = {}
    for path in checkpoints_in(run):
        with ignoring(RaykeepError, OSError, LookupError):  # it is being replaced, or damaged
            save, count, size = _facts(path, path.stat().st_mtime_ns)
            ranks[save] = ranks.get(save, 0) + count
            if ranks[save] == size or (agreed and path.parent.name == Path(agreed).name):
                found = save[-1], str(path.parent)
    return found


@lru_cache(64)
def _facts(path: Path, changed: int) -> tuple[tuple[Any, ...], int, int]:
    """Return the name of a part's state, how many ranks the part has, and how many there are."""
    layout = read_manifest(path).layout
    ranks = [*layout["ranks"].values()]
    return tuple(layout["save"]), len(ranks), ranks[0]["size"]
