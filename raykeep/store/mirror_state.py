"""Stores what a run knows of its mirror."""

from dataclasses import dataclass, field

from raykeep.store import documents
from raykeep.store.folder import RunFolder


@dataclass(frozen=True)
class MirrorState:
    uri: str  # without credentials
    step: int | None = None  # of the newest whole snapshot there
    time: float | None = None  # when that was uploaded
    error: str | None = None  # of the last try
    writers: list[str] = field(default_factory=list)  # the last tokens under which it has written
    restoring: bool = False  # a download is being moved into place


def read_mirror_state(folder: RunFolder) -> MirrorState | None:
    """None also if it is damaged. The mirror is then taken for another run's."""
    return documents.read_if_sound(MirrorState, folder.mirror)
