"""Finds the copies in the fast tier that belong to an actor's history as it is now."""

from raykeep.actor.recovery.recovered import Recovered
from raykeep.actor.saving import checkpoint_format
from raykeep.actor.saving.arena import MID_STEP, Copy, OpenCopy, stored_copies
from raykeep.checkpoint.errors import CheckpointError
from raykeep.checkpoint.reader import Checkpoint
from raykeep.fast_tier.client import Held
from raykeep.replay.records import Record
from raykeep.store.documents import UnreadableFile
from raykeep.store.folder import History
from raykeep.store.journal import read_records
from raykeep.util.log import ignoring


class SoundCopies:
    """Those up to the position `last` that the journal or a checkpoint names.

    Any other is of a call that never replied, or of steps that a rollback has undone. Without
    `mid_step`, only those from the ends of steps count.
    """

    def __init__(self, held: Held | None, history: History, last: int, *, mid_step: bool) -> None:
        self._held, self._history = held, history
        found = stored_copies(held) if held else []
        found = [each for each in found if mid_step or not each.manifest.layout[MID_STEP]]
        self._copies = {e.position: e for e in found if e.position <= last and self._is_named(e)}
        self.are_damaged = False  # as they share blocks, any may be if one is

    def positions(self) -> list[int]:
        return list(self._copies)

    def open(self, position: int) -> Checkpoint:
        assert self._held is not None
        return OpenCopy(self._copies[position], self._held)

    def hand_over(self, recovered: Recovered, newest: int) -> None:
        """Tell the recovered actor what it has saved. `newest` is its last durable checkpoint."""
        recovered.newest, cost = newest, recovered.cost
        recovered.copies = [] if self.are_damaged else list(self._copies.values())
        if recovered.is_a_copy and newest < recovered.position:
            seconds, size, payloads = self._copies[recovered.position].manifest.layout["owed"]
            cost.subtract(-seconds, -size, -payloads)

    def _is_named(self, copy: Copy) -> bool:
        history, at = self._history, copy.position
        with ignoring(UnreadableFile):
            for _, data in read_records(history.journal, at - 1, at):
                if Record.decode(data, history.journal).copy == copy.token:
                    return True
        with ignoring(CheckpointError):
            layout = Checkpoint(history.checkpoint(at), history.rank, whole=False).manifest.layout
            return bool(layout.get(checkpoint_format.COPY) == copy.token)
        return False
