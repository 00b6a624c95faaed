"""Commits each finished step by writing the mark, and makes some of those a snapshot."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from raykeep.actor.process.control import JournalEnd
from raykeep.calls.serialization import (
    Packed,
    has_pending_refs,
    pack,
    require_no_plain_handle,
    storable,
    unpack,
)
from raykeep.driver.actors.actor_manager import Prepared
from raykeep.driver.launch.parts import LaunchParts
from raykeep.driver.steps import driver_state
from raykeep.driver.steps.carried_refs import CarriedRefs
from raykeep.driver.steps.divergence import DivergenceGuard
from raykeep.driver.steps.kept_snapshots import KeptSnapshots
from raykeep.driver.steps.new_values import AsBuilt, as_built
from raykeep.driver.steps.resume import Resumed, resume
from raykeep.driver.variables.stored import Stored
from raykeep.errors import RaykeepError
from raykeep.history.resume_point import ResumePoint
from raykeep.rules.health import StepLog
from raykeep.state import process_settings, rng
from raykeep.store import snapshots
from raykeep.store.mark import Mark, Tags, encode_mark, write_mark
from raykeep.store.predecessors import read_predecessors
from raykeep.util import disk, jsonl
from raykeep.weights import versions

# A snapshot is taken anyway after this many seconds, or this many times the longest save.
_LONGEST_GAP, _GAP_IN_SAVES = 60.0, 40
_CHEAP_SAVE = 0.25
_LEAST_TIMEOUT = 10.0  # for a ref in an actor's state; a step's own time, if that is longer


class StepCommitter:
    """`kept` has the driver's own stateful objects, by name."""

    def __init__(self, parts: LaunchParts, kept: Mapping[str, Any], carried: CarriedRefs) -> None:
        self._carried = carried
        self._claim = parts.claim
        self._folder = parts.claim.folder
        self._actors = parts.actors
        self._kept = kept
        self._built: AsBuilt = {}
        self.snapshots = KeptSnapshots(parts.claim, parts.plan.snapshots, parts.plan.keep)
        self.guard = DivergenceGuard(parts.claim, parts.plan.divergence)
        self._early: list[str] = []  # the actors that were created before the loop
        self._server_calls: dict[str, bytes] = {}  # the last of each server
        self._first = 0  # the step that a new run counts from
        self._last: Mark | None = None
        self._committed_at = time.monotonic()
        self._timeout = _LEAST_TIMEOUT
        self._snapshot_at = -math.inf
        self._removed: set[str] = set()
        self.variables: Stored | None = None  # the script's, at the end of the last step
        self.save_seconds = 0.0  # the longest that an actor's last save took

    def begin(self, total: int, first: int = 0) -> Resumed | None:
        """Wait for the calls before the loop. Then go back to the last mark, or take a snapshot."""
        self._built = as_built(self._kept)
        process_settings.of_this_process.begin()
        resumed, mark = None, self._claim.mark
        if mark is None:
            size = read_predecessors(self._folder).metrics_bytes
            jsonl.truncate(self._folder.metrics, size)
            self._first = first
            self.guard.begin(first)
            results = self._prepare(first, self._timeout)
            self._early = list(results.journals)
            self._write(first, results, size, Tags())
            self._carried.begin(first, ())
        else:
            self._early = list(self._prepare(mark.step).journals)
            resumed = resume(self._claim, self._actors, self._kept, total)
            self._last = self._claim.mark
            assert self._claim.resume is not None
            stored = driver_state.decode(self._claim.resume.driver_state)
            self._server_calls = dict(stored.server_calls)
            self.variables = Stored(*stored.variables) if stored.variables else None
            self._carried.begin(self._claim.resume.mark.step, stored.dropped_refs)
            mark = self._claim.resume.mark
            self.guard.resume(mark)
            # After a change of settings, the first step is one that no replay has to cross.
            is_unchanged = mark.changes == len(self._claim.info.changes)
            if any(snapshots.whole(self._folder)) and is_unchanged:
                self._snapshot_at = time.monotonic()
            self.snapshots.resume(mark.step)
            is_cut_short = mark.tags and not self._has_a_snapshot_of(mark.step)
            if is_cut_short and not (is_unchanged and self._take_again(self._claim.resume)):
                self.snapshots.warn_of_loss(mark)
        self.snapshots.load()
        self._committed_at, self._actors.roster.names.in_loop = time.monotonic(), True
        return resumed

    def commit(self, step: int, log: StepLog) -> set[str]:
        """Make the step that is numbered `step` durable. Returns the versions that can go."""
        self._timeout = max(_LEAST_TIMEOUT, time.monotonic() - self._committed_at)
        # Listed first, so that what is published from now on is not judged by this mark.
        stored = versions.names_in(self._folder.versions)
        results = self._prepare(step + 1)
        self.guard.judge(step, log, self._actors.take_readings())
        tags = self.snapshots.tags(step + 1, log, is_healthy=not self.guard.health.trouble)
        if is_snapshot := bool(tags) or self._snapshot_is_due(results.journals):
            results = self._prepare(step + 1, self._timeout, is_routine=not tags)
        is_confirmed = self.guard.confirm(self.snapshots.marks)
        size = jsonl.append(self._folder.metrics, [{"step": step, **log.row}], sync=True)
        mark = self._write(step + 1, results, size, tags if is_snapshot else None)
        self._committed_at = time.monotonic()
        return stored - {*mark.versions} - self._prune(anyway=is_confirmed)

    def end_on_a_snapshot(self, timeout: float = math.inf) -> set[str]:
        """Make the last finished step a snapshot, and wait for its saves. Returns as `commit`."""
        last, stored = self._last, versions.names_in(self._folder.versions)
        assert last is not None
        self._actors.drain()
        if not self._has_a_snapshot_of(last.step):
            results = self._prepare(last.step, min(timeout, self._timeout))
            last = self._write(last.step, results, last.metrics_bytes, last.tags)
            self._actors.drain()
        return (
            stored - {*last.versions} - self._prune(anyway=True) - versions.held_in_this_process()
        )

    def _has_a_snapshot_of(self, step: int) -> bool:
        return any(each.step == step for each in snapshots.whole(self._folder))

    def _take_again(self, point: ResumePoint) -> bool:
        """Take a kept snapshot that a death has cut short, now that the job stands there again."""
        mark, results = point.mark, self._prepare(point.mark.step, self._timeout)
        own = {name: each for name, each in results.journals.items() if name in mark.positions}
        if not all(each.saved for each in own.values()):
            return False
        ranks = {name: size for name, size in mark.ranks.items() if name not in own}
        again = replace(
            mark,
            positions=mark.positions | {name: each.position for name, each in own.items()},
            ranks=ranks | {name: n for name, n in self._actors.groups.items() if name in own},
            versions=sorted(set(mark.versions).union(*(each.versions for each in own.values()))),
        )
        self._claim.lease.write(
            self._folder.snapshot(mark.step), encode_mark(again, point.driver_state)
        )
        self.snapshots.add(again)
        return True

    def _prepare(
        self, step: int, snapshot_timeout: float | None = None, *, is_routine: bool = False
    ) -> Prepared:
        results = self._actors.prepare_commit(
            step, snapshot_timeout=snapshot_timeout, is_routine=is_routine
        )
        self.save_seconds = max((e.save_seconds for e in results.journals.values()), default=0.0)
        return results

    def _snapshot_is_due(self, results: Mapping[str, JournalEnd]) -> bool:
        """Say whether the dearest actor is saving, so that the others' saves add little."""
        before = self._last.positions if self._last else {}
        saving = [
            r.save_seconds for n, r in results.items() if r.saved and r.position != before.get(n)
        ]
        others = max(
            (each.save_seconds for each in results.values() if not each.saved), default=0.0
        )
        if saving and others <= max(2 * max(saving), _CHEAP_SAVE):
            return True
        gap = max(_LONGEST_GAP, _GAP_IN_SAVES * self.save_seconds)
        return time.monotonic() - self._snapshot_at >= gap

    def _write(self, step: int, results: Prepared, metrics_bytes: int, tags: Tags | None) -> Mark:
        """Write the mark, and with `tags`, which may be empty, the snapshot."""
        folder, earlier, (journals, servers) = self._folder, self._claim.mark, results
        if is_snapshot := tags is not None and all(each.saved for each in journals.values()):
            self.guard.on_snapshot(step)
        needed = versions.held_in_this_process().union(*(r.versions for r in journals.values()))
        needed = needed.union(*(each.versions for each in servers.values()))
        states = {
            name: packed_state(name, each, self._on_wait) for name, each in self._kept.items()
        }
        needed = needed.union(*(each.versions for each in states.values()))
        needed.update(self.variables.contents.versions if self.variables else ())
        positions = {name: r.position for name, r in journals.items()}
        ranks, names = self._actors.groups, self._actors.roster.names
        self._server_calls = {
            name: calls
            for name, calls in self._server_calls.items()
            if name not in names.killed and name not in positions
        } | {name: each.calls for name, each in servers.items()}
        early = [name for name in self._early if name in positions]
        if earlier is not None:
            # An actor that this launch has not created yet keeps its place, and what it needs.
            for name in earlier.positions.keys() - {*results.names, *earlier.early, *names.killed}:
                positions[name], needed = earlier.positions[name], needed.union(earlier.versions)
                if name in earlier.ranks:
                    ranks[name] = earlier.ranks[name]
            if self._server_calls.keys() - results.names:
                needed.update(earlier.versions)
        for_replay = needed.union(*(each.replay_versions for each in journals.values()))
        mark = self._last = Mark(
            step=step,
            positions=positions,
            early=early,
            unnamed=dict(names.unnamed),
            versions=sorted(for_replay),
            metrics_bytes=metrics_bytes,
            ranks=ranks,
            stateless=[name for name in early if journals[name].stateless],
            servers=list(self._server_calls),
            lives=names.for_mark(),
            changes=len(self._claim.info.changes),
            tags=tags or Tags(),
            health=self.guard.health,
        )
        dropped = self._carried.end_step(step)
        variables = tuple(self.variables) if self.variables else None
        own = driver_state.DriverState(
            states, rng.capture(), self._server_calls, dropped, variables, self._built
        ).encode()
        if step > self._first:  # a run with no finished step starts over
            write_mark(folder, self._claim.lease, mark, own)
        if tags is not None:
            self._snapshot_at = time.monotonic()
        if is_snapshot:
            snapshot = replace(mark, versions=sorted(needed))  # as it needs no replay
            self._claim.lease.write(folder.snapshot(step), encode_mark(snapshot, own))
            self.snapshots.add(snapshot)
        elif tags:
            self.snapshots.warn_of_loss(mark)
        return mark

    def with_values_of_refs(self, packed: Packed) -> Packed:
        self._actors.wait_for("a ref in a variable of the loop", partial(has_pending_refs, packed))
        return storable(packed)

    def _on_wait(self, name: str, packed: Packed) -> None:
        self._actors.wait_for(f"a ref in {name!r}", partial(has_pending_refs, packed))

    def _prune(self, *, anyway: bool) -> set[str]:
        """Remove the snapshots that are no longer kept, and return the versions of the others."""
        self.snapshots.prune(anyway=anyway)
        self._remove_the_killed()
        return {name for each in self.snapshots.marks for name in each.versions}

    def _remove_the_killed(self) -> None:
        """Remove the folders of killed actors that no mark needs any more."""
        marks = [*self.snapshots.marks, *filter(None, [self._last])]
        killed = self._actors.roster.names.killed - self._removed
        for name in killed.difference(*(each.positions for each in marks)):
            disk.remove_tree(self._folder.actor(name).path)
            self._removed.add(name)


def packed_state(name: str, kept: Any, wait: Callable[[str, Packed], None] | None = None) -> Packed:
    """Pack the state of one of the driver's objects. `wait` waits for the refs in it.

    With none, this only shows that the state can be stored and unpickled.
    """
    try:
        packed = pack(kept.state_dict())
        require_no_plain_handle(packed)
        if wait is None:
            unpack(packed)
            return packed
        wait(name, packed)
        return storable(packed)
    except Exception as error:
        raise RaykeepError(f"the state_dict of {name!r} cannot be saved: {error}") from error
