"""Stores each warning, such as of creeping memory or a slow call, in a file of its own."""

import time
import uuid
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raykeep.store import documents
from raykeep.store.folder import RunFolder
from raykeep.store.mark import step_to_show


@dataclass(frozen=True)
class RunWarning:
    actor: str
    # "creep", "trimmed", "restarted", "slow_call", "waiting", "waiting_for_memory", "went_back",
    # "carried_ref", "divergence", "snapshot", "mirror", "callback", "slow_rank",
    # "silent_probe", "deadlock", "bad_node", "no_step", "not_resumed", "runs_alone", "retried" or
    # "readonly"
    kind: str
    time: float
    step: int | None  # None from a supervisor
    text: str
    limit_step: int | None = None  # at which a creep will meet the limit
    stacks: str = ""
    restarted: list[str] = field(default_factory=list)
    steps_lost: int = 0  # by going back to a snapshot


def write_warning(
    folder: RunFolder, launch: int, actor: str, kind: str, text: str, **more: Any
) -> None:
    """Write a warning of now. Its `step` is the one that is under way, unless that is given."""
    step = more.pop("step") if "step" in more else step_to_show(folder)
    warning = RunWarning(actor, kind, time.time(), step, text, **more)
    folder.warnings.mkdir(exist_ok=True)
    documents.write(folder.warnings / f"{launch}-{uuid.uuid4().hex[:8]}.json", warning)


def write_warning_once(folder: RunFolder, launch: int, actor: str, kind: str, text: str) -> None:
    """Write it unless this launch has the same text, as from another rank or an earlier process."""
    path = folder.warnings / f"{launch}-{zlib.crc32(text.encode()):08x}.json"
    if not path.exists():
        folder.warnings.mkdir(exist_ok=True)
        documents.write(path, RunWarning(actor, kind, time.time(), step_to_show(folder), text))


def warning_paths(folder: RunFolder, launch: int | None = None) -> list[Path]:
    return list(folder.warnings.glob(f"{'[0-9]*' if launch is None else launch}-*.json"))


def read_warnings(folder: RunFolder) -> list[RunWarning]:
    found = (documents.read(RunWarning, path) for path in warning_paths(folder))
    return sorted(filter(None, found), key=lambda each: each.time)
