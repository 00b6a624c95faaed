"""Stores the mark: the commit record of the last finished step, from which a run resumes.

It has three parts: a line of JSON, a line with the checksum of the other two, and the driver's
state.
"""

from dataclasses import dataclass, field

import xxhash

from raykeep.store import documents
from raykeep.store.folder import RunFolder
from raykeep.store.lease import Lease


@dataclass(frozen=True)
class Mark:
    step: int  # how many are finished
    positions: dict[str, int]  # of each lone actor's journal, and of each group's journals
    early: list[str]  # the actors that were created before the loop
    unnamed: dict[str, int]  # how many actors of each class were given a default name
    versions: list[str]  # the published versions that a resume may need
    metrics_bytes: int
    ranks: dict[str, int] = field(default_factory=dict)  # how many each group has
    stateless: list[str] = field(default_factory=list)  # early ones that a resume may leave out


def _checksum(line: bytes, driver_state: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(line + driver_state).encode()


def write_mark(folder: RunFolder, lease: Lease, mark: Mark, driver_state: bytes) -> None:
    line = documents.encode(mark)
    lease.write(folder.mark, b"\n".join([line, _checksum(line, driver_state), driver_state]))


def read_mark(folder: RunFolder) -> Mark | None:
    try:
        with folder.mark.open("rb") as file:
            return documents.decode(Mark, file.readline(), folder.mark)
    except FileNotFoundError:
        return None


def read_driver_state(folder: RunFolder) -> bytes:
    line, _, rest = folder.mark.read_bytes().partition(b"\n")
    checksum, _, driver_state = rest.partition(b"\n")
    if checksum != _checksum(line, driver_state):
        raise documents.UnreadableFile(f"{folder.mark} is damaged: its checksum does not match")
    return driver_state


def finished_steps(folder: RunFolder) -> int:
    mark = read_mark(folder)
    return mark.step if mark else 0
