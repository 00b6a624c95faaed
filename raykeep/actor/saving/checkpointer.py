"""Writes an actor's checkpoints on a background thread, and backs off after a failed one."""

import logging
import math
import os
import statistics
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from raykeep.actor.process.actor_context import ActorContext
from raykeep.actor.saving import retention
from raykeep.actor.saving.open_journal import OpenJournal
from raykeep.actor.saving.save_guard import ChangedDuringSave, SaveGuard
from raykeep.actor.saving.saved_state import Saved
from raykeep.checkpoint.commit import WriteOptions
from raykeep.checkpoint.joint import write_and_commit
from raykeep.checkpoint.writer import Written
from raykeep.distributed.broken_links import is_broken_link
from raykeep.errors import RaykeepError
from raykeep.redaction.hiding import redact
from raykeep.rules import save_interval
from raykeep.store import documents
from raykeep.store.folder import LastSave
from raykeep.store.lease import Fenced
from raykeep.store.timings import SaveStats, add_save, read_saves
from raykeep.util.log import ignoring, reporting
from raykeep.util.memory import Peak

logger = logging.getLogger(__name__)

_SAVES_COUNTED = 3
_VERSIONS_WORTH_A_SAVE = 2
_LEFT_FOR_JOURNALS = 16 << 20  # a save that filled the disk would take the run down with it


class Checkpointer:
    """`newest` is the position of the checkpoint that the actor has been recovered from."""

    def __init__(self, context: ActorContext, journal: OpenJournal, newest: int) -> None:
        launch, name, coordinator = context.launch, context.identity.name, context.coordinator
        self.error: Exception | None = None  # of the last save that was put off
        self._context = context
        self._name = name
        self._history = journal.history
        self._writer = journal.writer
        self._cost = journal.writer.cost
        self._cost.start = newest
        self._version_store = journal.version_store
        self._coordinator = coordinator.for_thread("save")
        self._lease = context.lease
        self._thread = ThreadPoolExecutor(1, "raykeep-save", _lower_priority)
        self._saving: Future[None] | None = None
        earlier = read_saves(self._history.saves)
        self.save_seconds = earlier.recent[-1].seconds if earlier else 0.0
        self._learn_from(earlier.recent if earlier else [])
        # Rank 0 weighs the costs for its group.
        self._deaths = None if coordinator.rank else save_interval.Deaths(launch.folder, name)
        self._saved_at = time.monotonic() - self._cost.seconds
        self._failures = 0
        self._retry_at = 0.0
        self._waited_since = math.inf  # when a call began to wait for the save
        self._position = 0  # of the last save that was begun
        self._guard: SaveGuard | None = None  # while it runs
        self._reads_must_wait = False

    @property
    def newest(self) -> int:
        return self._cost.start

    def is_urgent(self) -> bool:
        """Say whether the journal has reached its limit, or the last save has failed."""
        cost, limit = self._cost, self._context.launch.journal_limit
        # A large model is not saved for the sake of fewer bytes of payloads than its own.
        is_full = cost.bytes >= limit or cost.bytes + cost.payload_bytes >= max(limit, self._size)
        return is_full or self._failures > 0

    def is_overdue(self, *, at_step_end: bool, has_copies: bool) -> bool:
        """Apply Young's rule. At a step's end the next changing call is furthest off."""
        if self._deaths is None:
            return False
        if at_step_end:
            self._deaths.refresh()
        gap, replay = self._deaths.mean_gap(time.time(), has_copies=has_copies), self._cost.seconds
        since = max(time.monotonic() - self._saved_at, replay)
        return save_interval.urgency(replay, since, self._save_cost, gap) >= (
            1 if at_step_end else 3
        )

    def hides_behind_a_step(self) -> bool:
        """Say whether the last saves have held training up for much less than one now spares."""
        return save_interval.is_hidden(self._recent, self._cost.since_a_copy)

    def would_free_versions(self) -> bool:
        """Say whether to save for the sake of the versions that only a replay needs.

        A large state is not saved to free less than half its own size.
        """
        pins = self._writer.state.version_pins
        versions = pins.needed(self.newest) - pins.needed(self._writer.position)
        if len(versions) < _VERSIONS_WORTH_A_SAVE:
            return False
        saves = read_saves(self._history.saves)  # as only rank 0 knows the size otherwise
        size = saves.recent[-1].size if saves else 0
        return 2 * sum(map(self._version_store.size, versions)) >= size

    def replay_versions(self) -> frozenset[str]:
        """Return the versions that a replay from any of its checkpoints would load."""
        pins = self._writer.state.version_pins
        from_newest = pins.needed(self.newest)
        # A run that has gone back to a snapshot may lack those that were used before it.
        older = filter(self._version_store.has, pins.needed(0) - from_newest)
        return frozenset(from_newest.union(older))

    def can_start(self) -> bool:
        """Say whether no save is under way, and any back-off is over."""
        return not self.is_saving() and time.monotonic() >= self._retry_at

    def is_saving(self) -> bool:
        return self._saving is not None and not self._saving.done()

    def is_saving_a_copy(self) -> bool:
        return self.is_saving() and self._guard is None

    def is_saved(self) -> bool:
        """Say whether there is a checkpoint at the journal's end, or one is being written."""
        position = self._writer.position
        return (self.is_saving() and self._position == position) or self.newest == position

    def before_change(self) -> None:
        """Wait for a save for which the actor's memory must stay as it is."""
        if self._guard is not None:
            self.wait()

    def before_read(self) -> None:
        """Protect a running save from code that may change tensors, if only for a moment."""
        if self._reads_must_wait:
            self.before_change()
        elif (guard := self._guard) is not None:
            with self._context.pulse.held_by_a_save():
                guard.arm(self.is_saving)

    def back_off(self, error: Exception | None = None) -> None:
        """Put the next try off. That loses nothing: the journal still covers every call."""
        self._failures += 1
        self._retry_at = time.monotonic() + min(2.0 ** min(self._failures, 9), 60.0)
        self.error = error
        logger.info("%s puts off a save: %s", self._name, error or "it waits for replies")
        # A peer's death, or this process's replacement, is reported as that.
        if error is not None and not is_broken_link(error) and self._lease.is_held():
            text = f"raykeep: a save failed, and will be tried again: {error}"
            print(redact(text), file=sys.stderr)
            self._update_last_save(error=str(error))

    def start(self, saved: Saved, began: float) -> None:
        """Start a save at the journal's end. Calls may go on meanwhile."""
        position, state = self._writer.position, self._writer.state
        marks, published = list(state.marks.values()), state.version_pins.published
        covered = self._cost.seconds, self._cost.bytes, self._cost.payload_bytes

        self._position = position
        self._guard = None if saved.live is None else SaveGuard(saved.live)
        if self._guard is not None and self._context.user_object.has_threads():
            self._guard.arm(lambda: True)

        def save() -> None:
            started = time.monotonic()
            try:
                with self._context.pulse.saving_in_the_background(), Peak() as peak:
                    checkpoints = self._write(position, saved, published)
            except Exception as error:
                self._reads_must_wait |= isinstance(error, ChangedDuringSave)
                with reporting("recording a failed save"):
                    self.back_off(error)
                return
            finally:
                self._guard = None
                saved.release()
            self._cost.start, self._saved_at = position, began
            self.save_seconds = time.monotonic() - started
            self._cost.subtract(*covered)
            self._failures, self._retry_at = 0, 0.0
            step, seconds = saved.part.layout["step"], round(self.save_seconds, 3)
            logger.info("%s saved checkpoint %d in %.1f s", self._name, position, seconds)
            self._update_last_save(step=step, seconds=seconds, error=None)
            with reporting(f"deleting old checkpoints of {self._name}"), ignoring(Fenced):
                retention.prune(self._context, self._history, checkpoints, marks)
            if not self._coordinator.rank:
                held = min(max(time.monotonic() - self._waited_since, 0.0), seconds)
                times = round(time.time() - seconds, 3), step, position, seconds, round(held, 3)
                to_begin = round(started - began, 3)
                self._add_to_history(SaveStats(*times, 0, peak.before, peak.most, to_begin))

        self._waited_since = math.inf
        self._saving = self._thread.submit(save)

    def wait(self) -> None:
        """Wait for the save that is under way, if any. It does not raise if that fails."""
        if self._saving is not None:
            self._waited_since = time.monotonic()
            held = self._context.pulse.held_by_a_save() if self.is_saving() else nullcontext()
            with held, reporting(f"finishing a save of {self._name}"):
                self._saving.result()
            self._saving = None

    def _write(self, position: int, saved: Saved, published: int) -> list[int]:
        """Write and commit one checkpoint. Returns the positions of all that there are."""
        part, frozen = saved.part, saved.frozen
        reuse = [self._history.checkpoint(self.newest), *self._version_store.newest()]
        options = WriteOptions(reuse, frozen, leave_free=_LEFT_FOR_JOURNALS, make_parents=False)

        def before_the_commit(written: Written) -> None:
            if self._guard is not None:
                self._guard.check(written)
            saved.check(written)
            # Not at first, when it would hold up the `fsync` of the step's mark.
            self._version_store.make_durable(published)

        options = replace(options, check=before_the_commit)
        draft, budget = self._lease.scratch("checkpoint"), self._context.launch.budget
        notes, commit = {"step": part.layout["step"]}, partial(self._commit, draft, position)
        return write_and_commit(self._coordinator, draft, part, notes, budget, options, commit)

    def _commit(self, draft: Path, position: int) -> list[int]:
        path = self._history.checkpoint(position)
        path.parent.mkdir(exist_ok=True)
        self._lease.remove(path)  # of a try that failed after this point
        self._lease.put(draft, path)
        return self._history.checkpoints()

    def _update_last_save(self, **changes: Any) -> None:
        if self._coordinator.rank:
            return
        path = self._history.last_save
        with ignoring(OSError, RaykeepError):  # the disk is full, and the log has said so
            known = documents.read(LastSave, path) or LastSave()
            self._lease.write(path, documents.encode(replace(known, **changes)))

    def _add_to_history(self, stats: SaveStats) -> None:
        with ignoring(OSError):
            files = self._history.checkpoint(stats.position).rglob("*")
            size = sum(path.stat().st_size for path in files if path.is_file())
            stats = replace(stats, size=size)
        add_save(self._history, self._lease, self._name, stats)
        self._learn_from([*self._recent, stats])

    def _learn_from(self, saves: list[SaveStats]) -> None:
        self._recent = saves = saves[-_SAVES_COUNTED:]
        self._save_cost = statistics.median_high(map(save_interval.cost_of, saves)) if saves else 0
        self._size = saves[-1].size if saves else 0


def _lower_priority() -> None:
    """Keep this thread, and those that it starts, from interrupting a computation to wake."""
    with ignoring(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
