"""Holds the calls that build a server: its setup calls, and the last of each `latest` method.

A file carries them from process to process, and each step's mark from launch to launch.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from raykeep import disk, pickling
from raykeep.calls.serialization import Packed
from raykeep.distributed.identity import ActorIdentity
from raykeep.formats import Format
from raykeep.log import ignoring
from raykeep.replay.answers import AnswerCache

FORMAT: Format[Any] = Format()


class LoggedCall(NamedTuple):
    call_id: str
    method: str
    slot: str  # equal for calls that replace one another
    arguments: Packed
    in_loop: bool  # a resumed script makes the others again itself
    is_finished: bool = True


@dataclass
class CallLog:
    calls: list[LoggedCall] = field(default_factory=list)
    pushers: dict[str, ActorIdentity] = field(default_factory=dict)  # rank 0, by group
    answers: AnswerCache = field(default_factory=AnswerCache)  # for a call that Ray retries
    in_loop: bool = False

    def add(self, call: LoggedCall) -> None:
        self.calls = [each for each in self.calls if each.slot != call.slot] + [call]

    def encode(self) -> bytes:
        return pickling.dumps((FORMAT.version, self))

    @classmethod
    def read(cls, path: Path) -> "CallLog":
        with ignoring(FileNotFoundError):
            version, log = pickling.loads(disk.read_bytes(path))
            found: CallLog = FORMAT.upgrade(log, version, path)
            return found
        return cls()

    def for_mark(self, running: list[LoggedCall]) -> bytes:
        """Return what a resume must do again, as plain tuples. `running` calls count too."""
        calls = [tuple(each) for each in (*self.calls, *running) if each.in_loop]
        pushers = [(each.name, each.size) for each in self.pushers.values()]
        return pickling.dumps((FORMAT.version, (calls, pushers)))


def from_mark(data: bytes, path: Path) -> tuple[list[LoggedCall], list[str]]:
    """Undo `CallLog.for_mark`: return the calls, and the names of the actors that push."""
    version, stored = pickling.loads(data)
    calls, pushers = FORMAT.upgrade(stored, version, path)
    return [LoggedCall(*each) for each in calls], [name for name, _ in pushers]
