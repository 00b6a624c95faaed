"""Stores each warning, such as of creeping memory or a slow call, in a file of its own."""

import uuid
from dataclasses import dataclass, field
from pathlib import Path

from raykeep.store import documents
from raykeep.store.folder import RunFolder


@dataclass(frozen=True)
class Alert:
    actor: str
    # "creep", "trimmed", "restarted", "slow_call", "waiting", "waiting_for_memory", "went_back",
    # "spliced_stream", "carried_ref", "divergence", "snapshot", "mirror" or "callback"
    kind: str
    time: float
    step: int | None  # None from a supervisor
    text: str
    limit_step: int | None = None  # at which a creep will meet the limit
    stacks: str = ""
    restarted: list[str] = field(default_factory=list)
    steps_lost: int = 0  # by going back to a snapshot


def write_alert(folder: RunFolder, launch: int, alert: Alert) -> None:
    folder.warnings.mkdir(exist_ok=True)
    documents.write(folder.warnings / f"{launch}-{uuid.uuid4().hex[:8]}.json", alert)


def alert_paths(folder: RunFolder, launch: int | None = None) -> list[Path]:
    return list(folder.warnings.glob(f"{'[0-9]*' if launch is None else launch}-*.json"))


def read_alerts(paths: list[Path]) -> list[Alert]:
    found = (documents.read(Alert, path) for path in paths)
    return sorted(filter(None, found), key=lambda each: each.time)
