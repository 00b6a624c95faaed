"""Copies an actor's state to the fast tier after a dear call, before that call is journalled.

So a recovery loads what such a call has computed, and a call that a death cuts off before then is
simply made again. The record names its copy, and no copy that the journal does not name is loaded.
"""

import logging
import math
import time
import uuid
from collections import deque
from functools import partial
from typing import Any

from raykeep.actor.process.actor_context import ActorContext
from raykeep.actor.saving import checkpoint_format
from raykeep.actor.saving.arena import MID_STEP, Copy, CopySource, Draft, NoRoom
from raykeep.actor.saving.mid_step import MidStep
from raykeep.actor.saving.open_journal import OpenJournal
from raykeep.actor.saving.save_guard import ChangedDuringSave
from raykeep.actor.saving.saved_state import Saved, capture_whole, part_of
from raykeep.calls.methods import Kind
from raykeep.calls.serialization import has_pending_refs
from raykeep.checkpoint.errors import Damaged
from raykeep.checkpoint.joint import RankPart
from raykeep.checkpoint.parts import Placed
from raykeep.checkpoint.scanner import place_of
from raykeep.checkpoint.writer import Written, size_of
from raykeep.distributed.broken_links import is_broken_link
from raykeep.distributed.coordinator import highest
from raykeep.errors import RaykeepError
from raykeep.replay.records import Record
from raykeep.state.capture import Capture
from raykeep.state.gc_pause import GcPaused

logger = logging.getLogger(__name__)

_TIMES_A_COPY = 4  # that a dear call takes
_FOR_MANY_CALLS = 10  # cheap ones must together take this many times as long as a dear one
_DIGESTS = 3  # that a copy is taken to cost, until one has been timed
_LONGEST_PAUSE = 60.0  # after a copy that failed


class Copier:
    """It runs on the user's thread. `copies` are those that a recovery has found sound.

    Without `mid_step` it copies only at a step's end.
    """

    def __init__(
        self, context: ActorContext, journal: OpenJournal, copies: list[Copy], *, mid_step: bool
    ) -> None:
        self._mid_step = MidStep(context.user_object) if mid_step else None
        self._context = context
        self._user_object = context.user_object
        self._writer = journal.writer
        self._space = context.space(journal.history)  # None where no copy is to be made
        self._fingerprinter = journal.fingerprinter
        self._coordinator = context.coordinator
        self._copies = sorted(copies, key=lambda each: each.position)
        self._being_saved: Copy | None = None
        self._seconds = deque(self._copies[-1].manifest.layout["seconds"] if copies else (), 3)
        self._is_owed = False  # a dear call has had no copy
        self._pause, self._retry_at = 0.0, 0.0
        self.is_lacking = False  # the last copy could not be had in memory

    @property
    def has_copies(self) -> bool:
        return bool(self._copies) and not self._pause

    def owe(self) -> None:
        """Copy at the step's end, as the state is no longer one that a replay would give."""
        self._is_owed = True

    def append_call(self, record: Record) -> None:
        """Journal a call, with a copy of the state after it if it was dear."""
        if record.kind == Kind.SETUP and self._mid_step is not None:
            self._mid_step.begin_a_step()
        has_worked = record.outcome is not None and not record.outcome.failed
        if record.kind == Kind.CHANGING and has_worked and self._space is not None:
            is_dear = self._is_dear(record)
            self._is_owed |= is_dear
            is_due = is_dear or (not self._coordinator.size and self._has_many_calls())
            is_due = is_due and self._may_try() and self._is_safe_mid_step()
            if is_due and self._context.peers.meet(self._coordinator, record.seconds):
                self._append_with_a_copy(record)
                return
        self._append(record)

    def append_step_end(self, note: Record) -> None:
        """Journal a step's end, with the copy that its calls have gone without, if any."""
        if self._mid_step is not None:
            self._mid_step.begin_a_step()
        is_due = (self._is_owed or self._has_many_calls()) and self._may_try()
        if self._space is not None and self._coordinator.agree(lambda: is_due, any):
            self._append_with_a_copy(note)
        else:
            self._append(note)

    def for_a_checkpoint(self) -> Saved | None:
        """Return the present state as a copy, for a save that training need not wait for.

        None if the actor has no use for the fast tier, or cannot have it now.
        """
        if not self._coordinator.agree(lambda: self.has_copies and self._may_try(), all):
            return None
        is_current = self._copies[-1].position == self._writer.position
        if not self._coordinator.agree(lambda: is_current, all) and not self._copy(None):
            return None
        assert self._space is not None
        copy, held = self._copies[-1], self._space.open()
        if not self._coordinator.agree(lambda: held is not None and held.id == copy.file, all):
            self._copies = []
            if held is not None:
                held.close()
            return None
        assert held is not None
        self._being_saved, layout = copy, dict(copy.manifest.layout)
        sources = {key: CopySource(array, held) for key, array in copy.manifest.arrays.items()}

        def check(written: Written) -> None:
            if any(chunk.sums != sources[key].sums for key, chunk in written.chunks.items()):
                self._copies = []  # or the next would share the damage
                raise Damaged("its copy in the fast tier is damaged")

        def release() -> None:
            self._being_saved = None
            held.close()

        placed = {k: Placed(tuple(s), tuple(o), w) for k, (s, o, w) in layout.pop("placed").items()}
        frozen, *_ = [layout.pop(each) for each in ("frozen", "seconds", "owed", MID_STEP)]
        return Saved(RankPart(sources, placed, layout), set(frozen), None, check, release)

    def _is_dear(self, record: Record) -> bool:
        return self._outweighs_a_copy(record.seconds)

    def _has_many_calls(self) -> bool:
        return self._outweighs_a_copy(self._writer.cost.since_a_copy / _FOR_MANY_CALLS)

    def _outweighs_a_copy(self, seconds: float) -> bool:
        if seconds < self._context.launch.timeouts.dear:
            return False
        copy = min(self._seconds, default=_DIGESTS * self._fingerprinter.digest_seconds)
        return seconds >= _TIMES_A_COPY * copy

    def _is_safe_mid_step(self) -> bool:
        setups = self._writer.state.setup_calls.setups.values()
        return self._mid_step is not None and not self._mid_step.would_miss_something(
            self._fingerprinter.taken(), setups
        )

    def _may_try(self) -> bool:
        return time.monotonic() >= self._retry_at

    def _append(self, record: Record) -> None:
        self._fingerprinter.add_digest(record)
        self._writer.append(record)

    def _append_with_a_copy(self, record: Record) -> None:
        """Every rank is here. Its record reaches the journal once all have made their copies."""
        writer, position = self._writer, self._writer.position
        # A replay makes an unanswered call again, which a copy could not.
        is_waiting = len(self._context.outbox.unanswered()) > len(record.replies)
        ends = self._coordinator.agree(lambda: None if is_waiting else position, highest)
        with writer.withholding():
            if ends is not None:
                self._copy([record, *(Record("note") for _ in range(position, ends))])
            if writer.position == position:
                self._append(record)

    def _copy(self, records: list[Record] | None) -> bool:
        """Make a copy on every rank: of the state after `records`, which it appends, if any."""
        made: list[Copy] = []
        try:
            with self._context.pulse.held_by_a_save(), GcPaused():
                costs = self._coordinator.agree(partial(self._write, records, made), _dearest)
        except Exception as error:
            if is_broken_link(error):  # a peer has died, so the call is made again on every rank
                raise
            logger.info("the state is not copied to the fast tier: %s", error)
            self._pause = min(2 * self._pause or 1.0, _LONGEST_PAUSE)
            self._retry_at, self.is_lacking = time.monotonic() + self._pause, True
            return False
        self._copies = [*(each for each in self._copies if each.file == made[0].file), made[0]]
        self._seconds += [] if costs is None else [costs]
        self._is_owed, self._pause, self.is_lacking = False, 0.0, made[0].manifest.synced
        self._writer.cost.since_a_copy = 0.0
        return True

    def _write(self, records: list[Record] | None, made: list[Copy]) -> float | None:
        """Returns the seconds that it took, unless those say nothing of the next."""
        began, position = time.perf_counter(), self._writer.position
        captured = capture_whole(self._user_object, self._coordinator)
        if has_pending_refs(captured.skeleton):
            raise RaykeepError("it holds an ObjectRef whose task has not ended")
        try:
            return self._write_draft(captured, records, made, began)
        except NoRoom:  # in memory, perhaps, so that the disk has taken its place
            if self._writer.position != position:
                raise
            return self._write_draft(captured, records, made, math.nan)

    def _write_draft(
        self, captured: Capture, records: list[Record] | None, made: list[Copy], began: float
    ) -> float | None:
        assert self._space is not None
        user_object, writer, token = self._user_object, self._writer, uuid.uuid4().hex
        blocks, scanner = list(captured.sources.values()), user_object.scanner
        size, self._copies = sum(map(size_of, blocks)), self._still_needed()
        with Draft(self._space, self._copies, scanner, size, self._context.pulse.renew) as draft:
            scans = draft.add(captured.sources)
            if user_object.has_threads() and _sums(scanner.scan(blocks)) != _sums(scans):
                raise ChangedDuringSave("a thread changed a tensor while it was being copied")
            known = dict(zip(map(place_of, blocks), scans, strict=True))
            if records is not None:
                self._fingerprinter.add_digest(records[0], known)
                records[-1].copy = token
                for record in records:
                    writer.append(record)
            part = part_of(user_object, writer, captured, self._fingerprinter.as_saved(known))
            draft.add({k: each for k, each in part.sources.items() if k not in captured.sources})
            layout = part.layout | self._notes(captured, token)
            layout[MID_STEP] = records is not None and records[0].step is None
            made.append(draft.commit(writer.position, token, layout))
            is_new = draft.in_memory and 8 * draft.new_bytes() > max(size, 1 << 24)
            is_usual = records is not None and not is_new
        seconds = time.perf_counter() - began
        logger.info("copied %d MiB to the fast tier in %.2f s", size >> 20, seconds)
        return seconds if is_usual and not math.isnan(seconds) else None

    def _notes(self, captured: Capture, token: str) -> dict[str, Any]:
        cost = self._writer.cost
        return {
            checkpoint_format.COPY: token,
            "placed": dict(captured.placed),
            "frozen": sorted(captured.frozen),
            "seconds": list(self._seconds),
            "owed": [cost.seconds, cost.bytes, cost.payload_bytes],
        }

    def _still_needed(self) -> list[Copy]:
        """Return the copies for a recovery, for the restart of the driver, and for a save."""
        copies, saving = list(self._copies), self._being_saved
        last_mark = max(self._writer.state.marks.values(), default=0)
        # One that was made for a checkpoint counts only once that is written.
        named = [each for each in copies if each is not saving]
        marked = [each for each in named if each.position <= last_mark]
        needed = {*copies[-1:], *named[-1:], *marked[-1:], *filter(None, [saving])}
        return sorted(needed, key=lambda each: each.position)


def _sums(scans: list[Any]) -> list[tuple[str, ...]]:
    return [each.sums for each in scans]


def _dearest(seconds: list[float | None]) -> float | None:
    return max(filter(None, seconds), default=None)
