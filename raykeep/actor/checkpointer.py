"""One actor's checkpoints: when to take one, writing it in the background, and which to keep."""

import math
import os
import shutil
import sys
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from raykeep import pickling
from raykeep.calls.methods import Kind
from raykeep.calls.serialization import Packed, storable
from raykeep.checkpoint.commit import WriteOptions, write_checkpoint
from raykeep.checkpoint.errors import Damaged
from raykeep.checkpoint.joint import RankPart, write_jointly
from raykeep.checkpoint.manifest import read_manifest
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.staging import Blob
from raykeep.context import Launch
from raykeep.distributed.coordinator import Coordinator
from raykeep.distributed.rendezvous import is_broken_link
from raykeep.errors import RaykeepError
from raykeep.formats import Format
from raykeep.memory import Peak
from raykeep.replay.state import Pin, Record, ReplayState
from raykeep.state.capture import Capture
from raykeep.state.rng import RngStates
from raykeep.store import documents, journal
from raykeep.store.folder import History, LastSave
from raykeep.store.lease import Lease
from raykeep.store.timings import SaveStats, add_save, read_saves
from raykeep.weights.store import VersionStore

# An upgrade takes the book's fields and the state's skeleton.
FORMAT: Format[tuple[dict[str, Any], Packed]] = Format()
_BOOK = "@book"
_SHORTEST_INTERVAL = 2.0  # seconds of replay
_REPLAY_PER_SAVE = 8.0  # so that a slow disk is kept busy for at most a ninth of the time
_SECONDS_A_RECORD = 1e-4
_ROOM_FOR_JOURNALS = 16 << 20  # a save that filled the disk would take the run down with it


def read_replay_state(checkpoint: Checkpoint, budget: int) -> tuple[ReplayState, Packed]:
    """The book and the skeleton of the actor's state."""
    version = FORMAT.check(checkpoint.manifest.layout.get("actor"), checkpoint.folder)
    stored = pickling.loads(checkpoint.read_bytes(_BOOK, budget))
    fields, skeleton = FORMAT.upgrade(stored, version, checkpoint.folder)
    return ReplayState(**fields), skeleton


def to_keep(
    checkpoints: Sequence[int], segments: Sequence[int], marks: Collection[int], keep: int
) -> tuple[set[int], set[int]]:
    """The last few checkpoints, the one that each mark resumes from, and their journal segments."""
    kept = set(checkpoints[-keep:])
    # Until there are enough, the journal from its start stands in for the oldest.
    spans = [(min(kept) if len(kept) == keep else 0, float("inf"))]
    for mark in marks:
        base = max((position for position in checkpoints if position <= mark), default=0)
        kept.add(base)
        spans.append((base, mark))
    ends = [*segments[1:], float("inf")]
    needed = {
        first
        for first, end in zip(segments, ends, strict=True)
        if any(first <= stop and start < end for start, stop in spans)
    }
    return kept, needed


def _give_way() -> None:
    """This thread, and those that it starts, then interrupt no computation when they wake."""
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class Checkpointer:
    def __init__(
        self,
        launch: Launch,
        name: str,
        history: History,
        shelf: VersionStore,
        lease: Lease,
        coordinator: Coordinator,
    ) -> None:
        self._name = name
        self._lease = lease
        self._coordinator = coordinator
        self.error: Exception | None = None
        self._launch = launch
        self._history = history
        self._shelf = shelf
        self._thread = ThreadPoolExecutor(1, "raykeep-save", _give_way)
        self._saving: Future[None] | None = None
        self.newest = max(history.checkpoints(), default=0)
        earlier = read_saves(history.saves)
        self._save_seconds = earlier.recent[-1].seconds if earlier else 0.0
        self._replay_seconds = 0.0
        self._replaceable_seconds = 0.0
        self._bytes = 0
        self._failures = 0
        self._retry_at = 0.0
        self._wanted_at = math.inf  # when a call began to wait for the save

    def count(self, record: Record, size: int) -> None:
        """Add a record to the cost of the next restore."""
        self._bytes += size
        self._replay_seconds += _SECONDS_A_RECORD
        if record.may_be_skipped:
            self._replaceable_seconds = record.seconds
        elif record.type == "call" and record.kind != Kind.READONLY:
            self._replay_seconds += record.seconds + self._replaceable_seconds
            self._replaceable_seconds = 0.0

    def is_due(self, *, at_step_end: bool) -> bool:
        """A step's end is the better moment: the next changing call is usually furthest off."""
        interval = max(_SHORTEST_INTERVAL, _REPLAY_PER_SAVE * self._save_seconds)
        overdue = self._replay_seconds >= interval * (1 if at_step_end else 3)
        owed = overdue or self._failures > 0 or self._bytes >= self._launch.journal_limit
        return owed and self.may_try()

    def may_try(self) -> bool:
        idle = self._saving is None or self._saving.done()
        return idle and time.monotonic() >= self._retry_at

    def put_off(self, error: Exception | None = None) -> None:
        """A save could not be made. That costs nothing yet: the journal still covers every call."""
        self._failures += 1
        self._retry_at = time.monotonic() + min(2.0 ** min(self._failures, 9), 60.0)
        self.error = error
        # A peer's death, or this process's replacement, is reported as that.
        if error is not None and not is_broken_link(error) and self._lease.is_held():
            print(f"raykeep: a save failed, and will be tried again: {error}", file=sys.stderr)
            self._report(error=str(error))

    def begin(
        self,
        position: int,
        book: ReplayState,
        state: Capture,
        changed: dict[str, str | None],
        shown: AbstractContextManager[None],
    ) -> None:
        """The state must not change until `wait` returns. The book may."""
        skeleton = storable(state.skeleton)
        if skeleton.versions:
            book.pins.append(Pin(skeleton.versions, position + 1))
        sources = {_BOOK: Blob(pickling.dumps((vars(book), skeleton))), **state.sources}
        step, marks, published = max(book.marks, default=0), [*book.marks.values()], book.published
        layout = {"actor": FORMAT.version, "step": step, "blocks": state.blocks}
        part = RankPart(
            sources, state.placed, layout | {"tensors": state.tensors, "changed": changed}
        )
        replay_seconds, journal_bytes = self._replay_seconds, self._bytes

        def write() -> None:
            started = time.monotonic()
            reuse = [self._history.checkpoint(self.newest), *self._shelf.newest()]
            plan = WriteOptions(
                reuse, state.frozen, leave_free=_ROOM_FOR_JOURNALS, make_parents=False
            )
            try:
                with shown, Peak() as peak:
                    self._coordinator.each(lambda: self._shelf.make_durable(published))
                    checkpoints = self._write(position, part, plan)
            except Exception as error:
                self.put_off(error)
                raise
            self.newest = position
            self._save_seconds = time.monotonic() - started
            self._replay_seconds -= replay_seconds
            self._bytes -= journal_bytes
            self._failures, self._retry_at = 0, 0.0
            self._report(step=step, seconds=round(self._save_seconds, 3), error=None)
            self._prune(checkpoints, marks)
            self._record(step, position, peak)

        self._wanted_at = math.inf
        self._saving = self._thread.submit(write)

    def _write(self, position: int, part: RankPart, plan: WriteOptions) -> list[int]:
        """Returns the positions of all the checkpoints."""
        draft, budget = self._lease.scratch("checkpoint"), self._launch.budget
        commit = partial(self._commit, draft, position)
        try:
            if self._coordinator.size:
                notes = {"step": part.layout["step"]}
                return write_jointly(self._coordinator, draft, part, notes, budget, plan, commit)
            write_checkpoint(draft, part.sources, part.layout, budget, plan)
            return commit()
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _commit(self, draft: Path, position: int) -> list[int]:
        path = self._history.checkpoint(position)
        path.parent.mkdir(exist_ok=True)
        self._lease.remove(path)  # of a try that failed after this point
        self._lease.put(draft, path)
        return self._history.checkpoints()

    def wait(self) -> None:
        if self._saving is not None:
            self._wanted_at = time.monotonic()
            self._saving.exception()
            self._saving = None

    def _report(self, **news: Any) -> None:
        if self._coordinator.rank:
            return
        with suppress(OSError, RaykeepError):  # the disk is full, and the log has said so
            known = documents.read(LastSave, self._history.last_save) or LastSave()
            self._lease.write(self._history.last_save, documents.encode(replace(known, **news)))

    def _record(self, step: int, position: int, peak: Peak) -> None:
        if self._coordinator.rank:
            return
        seconds = self._save_seconds
        held = round(min(max(time.monotonic() - self._wanted_at, 0.0), seconds), 3)
        with suppress(OSError):
            files = self._history.checkpoint(position).rglob("*")
            size = sum(path.stat().st_size for path in files if path.is_file())
            times = round(time.time() - seconds, 3), step, position, round(seconds, 3), held
            save = SaveStats(*times, size, peak.before, peak.most)
            add_save(self._history, self._lease, self._name, save)

    def _prune(self, checkpoints: list[int], marks: list[int]) -> None:
        history = self._history
        segments = journal.segments(history.journal)
        kept, needed = to_keep(checkpoints, segments, marks, self._launch.keep)
        for position in set(checkpoints) - kept if self._coordinator.rank == 0 else ():
            self._discard(position)
        for first in set(segments) - needed:
            self._lease.remove(journal.segment_path(history.journal, first))

    def _discard(self, position: int) -> None:
        self._lease.remove(self._history.checkpoint(position))


def initial_rng_states(history: History, budget: int) -> RngStates:
    """The generators as `__init__` first found them, if a checkpoint still tells."""
    for position in history.checkpoints():
        with suppress(Damaged):
            path = history.checkpoint(position)
            if history.rank < read_manifest(path).layout.get("parts", 1):
                book, _ = read_replay_state(Checkpoint(path, history.rank, whole=False), budget)
                return next(iter(book.setups.values())).before
    return {}
