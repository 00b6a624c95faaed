"""Keeps the outcomes of read-only calls that may yet be asked for again, in memory if it can.

They need a place in the journal only when the state is about to change.
"""

from raykeep.calls.messages import Header, Outcome
from raykeep.replay.records import Record
from raykeep.replay.writer import JournalWriter
from raykeep.state import rng

# Ray keeps a larger result on the node that made it, and makes the call again if that node dies.
_LARGEST_INLINE_RESULT = 64 << 10


class ReadAnswers:
    def __init__(self, writer: JournalWriter, *, several_nodes: bool) -> None:
        self._writer = writer
        self._several_nodes = several_nodes
        self._unrecorded: dict[str, dict[int, tuple[Header, Outcome]]] = {}  # by caller

    def keep(self, header: Header, outcome: Outcome) -> None:
        """Keep the outcome of a call that changed no attribute: in memory, if that is enough."""
        after = rng.changes(rng.capture(), self._writer.state.generators)
        size = sum(value.size() for value in outcome.values)
        if after or (self._several_nodes and size > _LARGEST_INLINE_RESULT):
            self._writer.append(
                Record("answer", header, outcome=outcome.for_journal(), after=after)
            )
        else:
            outcome.detach()
            self._unrecorded.setdefault(header.caller, {})[header.number] = header, outcome

    def journal(self) -> None:
        unrecorded, self._unrecorded = self._unrecorded, {}
        for waiting in unrecorded.values():
            for header, outcome in waiting.values():
                self._writer.append(Record("answer", header, outcome=outcome.for_journal()))

    def drop_acknowledged(self, header: Header) -> None:
        """Forget the read-only outcomes that the caller says it has received."""
        waiting = self._unrecorded.get(header.caller, {})
        while waiting and (oldest := next(iter(waiting))) < header.acked:
            del waiting[oldest]

    def forget(self, callers: set[str]) -> None:
        self._unrecorded = {k: v for k, v in self._unrecorded.items() if k not in callers}
