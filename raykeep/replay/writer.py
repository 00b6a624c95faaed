"""Appends records to an actor's journal, and keeps what is derived from them in step."""

from collections.abc import Iterator
from contextlib import contextmanager

from raykeep.calls.messages import Outcome
from raykeep.calls.outbox import Outbox
from raykeep.distributed.coordinator import Coordinator
from raykeep.replay.cost import ReplayCost
from raykeep.replay.payload_files import PayloadWriter
from raykeep.replay.records import Record
from raykeep.replay.state import ReplayState
from raykeep.store.documents import UnreadableFile
from raykeep.store.journal import Journal, read_segment, segments
from raykeep.util.log import ignoring


class JournalWriter:
    """Every record of a running actor goes through here, on the user's thread."""

    def __init__(
        self,
        journal: Journal,
        payloads: PayloadWriter,
        state: ReplayState,
        cost: ReplayCost,
        outbox: Outbox,
    ) -> None:
        self.journal = journal
        self.payloads = payloads
        self.state = state
        self.cost = cost
        self._withheld: list[bytes] | None = None
        self._outbox = outbox

    @property
    def position(self) -> int:
        return self.journal.position + len(self._withheld or ())

    def append(self, record: Record) -> None:
        data = record.encode(self.payloads.name_of)
        if self._withheld is None:
            self._write(data)
        else:
            self._withheld.append(data)
        if record.outcome is not None:
            self.payloads.end_call()
        self.state.apply(self.position - 1, record)
        self._outbox.on_journalled(record.replies)
        self.cost.add(record, len(data))

    @contextmanager
    def withholding(self) -> Iterator[None]:
        """Let the block's records count at once, and reach the journal only at its end."""
        withheld: list[bytes] = []
        self._withheld = withheld
        yield  # an error ends the process
        self._withheld = None
        for data in withheld:
            self._write(data)

    def _write(self, data: bytes) -> None:
        if self.journal.several_nodes:
            self.payloads.sync()
        self.journal.append(data)

    def sync(self) -> None:
        self.payloads.sync()
        self.journal.sync()

    def start_segment(self) -> None:
        self.payloads.sync()
        self.journal.start_segment()

    def align(self, coordinator: Coordinator) -> None:
        """Pad the ranks' journals to one position, which can then name a checkpoint or a mark."""
        furthest = coordinator.agree(lambda: self.position, lambda positions: max(positions))
        for _ in range(self.position, furthest):
            self.append(Record("note"))

    def find_outcome(self, call_id: str) -> Outcome | None:
        """Search the segments that are left for the outcome of an old call."""
        folder = self.journal.folder
        for first in reversed(segments(folder)):
            with ignoring(FileNotFoundError, UnreadableFile):  # pruned meanwhile
                for record in [Record.decode(each, folder) for each in read_segment(folder, first)]:
                    for header, outcome in record.outcomes:
                        if header.call_id == call_id:
                            return outcome
        return None
