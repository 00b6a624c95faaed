"""Reads the journal once before a replay, for what the replay must know in advance."""

from collections.abc import Iterable, Iterator

from raykeep.calls.outbox import Replies
from raykeep.checkpoint.errors import Damaged
from raykeep.replay.records import Record
from raykeep.replay.skips import SkipPlan
from raykeep.replay.state import ReplayState
from raykeep.store.journal import Journal


class Lookahead:
    """Covers the records from `start` on, where `state` is that of the checkpoint there."""

    def __init__(
        self, journal: Journal, start: int, state: ReplayState, cut: float, abandoned: Iterable[str]
    ) -> None:
        self._journal = journal
        self._start = start
        self._abandoned = set(abandoned)
        self.replies: Replies = {}  # a reply may be recorded long after the call that asked for it
        self.last_barrier = start  # the position after the last step's end
        self.skips = SkipPlan(state, cut)

        for record in (state.setup_calls.setups | state.setup_calls.latest).values():
            self.replies |= record.replies
        if state.is_rank:
            self._abandoned |= {each.abandons for _, each, _ in self.records() if each.abandons}
        for position, record, _ in self.records():
            if record.resized:
                raise Damaged(f"checkpoint {start} is from another number of ranks")
            for call, reply in record.replies.items():
                self.replies.setdefault(call, reply)
            if record.step is not None:
                self.last_barrier = position + 1
            self.skips.add(position, record)

    def records(self) -> Iterator[tuple[int, Record, int]]:
        """Yield each record with its position and size. An abandoned call is only its answer."""
        for position, data in self._journal.read(self._start):
            record = Record.decode(data)
            if record.type == "call" and record.call_id in self._abandoned:
                record.type, record.arguments = "answer", None
            yield position, record, len(data)
