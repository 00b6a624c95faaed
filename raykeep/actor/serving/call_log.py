"""Holds the calls that build a server: its setup calls, and the last of each `latest` method.

A journal carries them from process to process, and each step's mark from launch to launch.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from raykeep.calls.messages import Header, Outcome
from raykeep.calls.serialization import Packed
from raykeep.distributed.identity import ActorIdentity
from raykeep.replay.answers import AnswerCache
from raykeep.store import journal
from raykeep.store.lease import Lease
from raykeep.util import pickling
from raykeep.util.formats import Format

FORMAT: Format[Any] = Format()
_LEAST_TO_COMPACT = 1 << 20  # bytes of the journal


class LoggedCall(NamedTuple):
    call_id: str
    method: str
    slot: str  # equal for calls that replace one another
    arguments: Packed
    in_loop: bool  # a resumed script makes the others again itself
    is_finished: bool = True


class Entry(NamedTuple):
    """One change to a log."""

    call: LoggedCall | None = None  # which has succeeded
    answer: tuple[Header, Outcome] | None = None
    pushers: tuple[ActorIdentity, ...] = ()
    begins_loop: bool = False


@dataclass
class CallLog:
    calls: dict[str, LoggedCall] = field(default_factory=dict)  # by slot, in their order
    pushers: dict[str, ActorIdentity] = field(default_factory=dict)  # rank 0, by group
    answers: AnswerCache = field(default_factory=AnswerCache)  # for a call that Ray retries
    in_loop: bool = False

    def apply(self, entry: Entry) -> None:
        if entry.call is not None:
            self.calls.pop(entry.call.slot, None)
            self.calls[entry.call.slot] = entry.call._replace(is_finished=True)
        if entry.answer is not None:
            self.answers.add(*entry.answer)
        self.pushers |= {each.name: each for each in entry.pushers}
        self.in_loop |= entry.begins_loop

    def for_mark(self, running: list[LoggedCall]) -> bytes:
        """Return what a resume must do again, as plain tuples. `running` calls count too."""
        calls = [tuple(each) for each in (*self.calls.values(), *running) if each.in_loop]
        pushers = [(each.name, each.size) for each in self.pushers.values()]
        return pickling.dumps((FORMAT.version, (calls, pushers)))


class StoredLog:
    """A `CallLog` in a journal of this launch, for one thread at a time.

    Each entry is appended, so a call costs the same however many keys there are. Once the entries
    outweigh the log, a new segment begins with the whole of it, and the older ones go.
    """

    def __init__(self, folder: Path, lease: Lease, *, several_nodes: bool) -> None:
        self._lease = lease
        self._journal = journal.Journal(folder, lease, several_nodes=several_nodes)
        self.log, self._whole_bytes, self._entry_bytes = CallLog(), 0, 0
        for _, data in self._journal.read(journal.segments(folder)[0]):
            if isinstance(stored := pickling.loads(data), CallLog):
                self.log, self._whole_bytes, self._entry_bytes = stored, len(data), 0
            else:
                self.log.apply(stored)
                self._entry_bytes += len(data)

    def append(self, entry: Entry) -> None:
        """Store an entry that has just been applied to `log`."""
        data = pickling.dumps(entry)
        self._entry_bytes += len(data)
        if self._entry_bytes <= max(self._whole_bytes, _LEAST_TO_COMPACT):
            self._journal.append(data)
            return
        self._journal.start_segment()
        self._journal.append(whole := pickling.dumps(self.log))
        self._whole_bytes, self._entry_bytes = len(whole), 0
        for first in journal.segments(self._journal.folder)[:-1]:
            self._lease.remove(journal.segment_path(self._journal.folder, first))


def from_mark(data: bytes, path: Path) -> tuple[list[LoggedCall], list[str]]:
    """Undo `CallLog.for_mark`: return the calls, and the names of the actors that push."""
    version, stored = pickling.loads(data)
    calls, pushers = FORMAT.upgrade(stored, version, path)
    return [LoggedCall(*each) for each in calls], [name for name, _ in pushers]
