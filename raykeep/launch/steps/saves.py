"""Holds a rank's saved states: the newest in the fast tier, and one in the run folder.

A state counts once every rank has it. Until then, each keeps the one before as well.
"""

import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from raykeep.actor.saving.arena import Copy, Draft, NoRoom, OpenCopy, stored_copies
from raykeep.checkpoint.node_budget import rank_budget
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.scanner import Scanner
from raykeep.checkpoint.staging import DEFAULT_BUDGET, parse_budget
from raykeep.checkpoint.writer import size_of
from raykeep.errors import RaykeepError
from raykeep.fast_tier.client import Space, TierSettings, usage
from raykeep.launch.steps import durable
from raykeep.launch.steps.durable import Part, Save
from raykeep.launch.steps.ranks import Ranks
from raykeep.store.launching import Launch
from raykeep.upgrades.step_checkpoint import FORMAT
from raykeep.util import disk
from raykeep.util.log import ignoring

_TIMES_A_WRITE = 40  # that pass between two writes to the run folder
_LEAST_AFTER_A_FAILURE = 10.0


class Found(NamedTuple):
    save: Save
    checkpoint: Checkpoint
    is_a_copy: bool


class _Report(NamedTuple):
    """What a rank says after a save."""

    has_the_copy: bool
    is_writing: bool
    is_due: bool
    failure: str | None  # of the last write


class Saves:
    """Every rank makes the same calls. `folder` takes the durable states of training `number`."""

    def __init__(
        self, launch: Launch, number: int, folder: Path, ranks: Ranks, warn: Callable[[str], None]
    ) -> None:
        self._folder, self._ranks, self._warn = folder, ranks, warn
        self._tier = launch.supervisors_folder
        self.budget = parse_budget(launch.options.get("budget", DEFAULT_BUDGET))
        self._labels = {rank: durable.label_of(number, rank) for rank in ranks.on_this_node}
        local_dir = launch.options.get("local_dir")
        tier = TierSettings(local_dir and Path(local_dir), self._tier.supervisor_lock)
        self._space = Space(self._tier, tier, self._labels[ranks.rank], folder, None)
        self._scanner = Scanner(self.budget // len(self._labels), has_sketches=False)
        self._token = ranks.gather(uuid.uuid4().hex)[0]
        self._copies: dict[Save, Copy] = {}
        self._thread = ThreadPoolExecutor(1, "raykeep-save")
        self._write: Future[str | None] = self._thread.submit(lambda: None)
        self._being_written: Save | None = None
        self._next_write, self._has_lacked_room = 0.0, False
        self.newest: Save | None = None  # that a restart would go on from
        self.durable: Save | None = None  # the newest that every rank has in the run folder

    def find(self, stack: ExitStack) -> Found | None:
        """Return this rank's share of the newest state that every rank has."""
        written: dict[Save, Checkpoint] = {}
        self._ranks.each(lambda: written.update(durable.shares_of(self._folder, self._ranks.rank)))
        if (held := self._space.open()) is not None:
            stack.enter_context(held)
            self._copies = {Save(*e.manifest.layout["save"]): e for e in stored_copies(held)}
        self.durable = max(set.intersection(*self._ranks.gather({*written})), default=None)
        anywhere = set.intersection(*self._ranks.gather({*self._copies, *written}))
        if (save := max(anywhere, default=None)) is None:
            return None
        if held is not None and save in self._copies:
            return Found(save, OpenCopy(self._copies[save], held), is_a_copy=True)
        return Found(save, written[save], is_a_copy=False)

    def go_on_from(self, save: Save | None) -> None:
        """Drop the later states, which not every rank has. With None, drop them all."""
        self.newest, self.durable = save, self.durable if save else None
        self._keep_copies(save)
        if self._is_the_writer:
            durable.remove(self._folder, after=save.position if save else 0)
        self._ranks.gather(None)

    def drop_the_copies(self) -> None:
        self._keep_copies()

    def save(self, step: int, part: Part, *, durably: bool) -> bool:
        """Copy the state, and write it in the background if that is due. Says if it was saved.

        With `durably`, it is in the run folder on return. So it is, whenever a write is due, if a
        node has no room for a copy.
        """
        save = Save((self.newest.position if self.newest else 0) + 1, self._token, step)
        facts = {"steps": FORMAT.version, "save": save, "size": self._ranks.size}
        part = Part(part.sources, part.layout | facts | {"node": self._ranks.on_this_node})
        reports = self._report(has_the_copy=self._copy(save, part), waits=durably)
        is_due = durably or (not self._being_written and all(each.is_due for each in reports))
        if has_copies := all(each.has_the_copy for each in reports):
            self.newest = save
            self._keep_copies(save, self._being_written)
            if is_due:
                arguments = self._folder, save, self._tier, self._labels, self.budget
                self._start(save, partial(durable.write_from_the_tier, *arguments), by_all=False)
            if durably:
                self._report(waits=True)
        elif not self._has_lacked_room:
            self._has_lacked_room = True
            reason = (held := usage(self._tier)) and held.reason
            self._warn(
                f"a node has no room in its fast tier{f' ({reason})' * bool(reason)}. While that "
                "lasts, a death costs the steps since the last save to the run folder"
            )
        if is_due and self.durable != save and (durably or not has_copies):
            self._start(save, partial(self._write_from_memory, save, part), by_all=True)
            self._report(waits=True)
            if self.durable == save:
                self.newest = save
            if not has_copies:
                self._keep_copies(self.newest)
        return self.newest == save

    def close(self, *, is_needed: bool) -> None:
        """Copies that are not needed are dropped, if the run folder has the newest state."""
        if not is_needed and self.durable == self.newest:
            self.drop_the_copies()
        self._space.close()
        self._thread.shutdown(wait=False)

    @property
    def _is_the_writer(self) -> bool:
        return self._ranks.rank == self._ranks.on_this_node[0]

    def _copy(self, save: Save, part: Part) -> bool:
        size = sum(map(size_of, part.sources.values()))
        self._keep_copies(self.newest, self._being_written)
        for _ in range(2):  # the disk may have taken the place of memory
            with ignoring(NoRoom, OSError):
                kept = [self._copies[each] for each in sorted(self._copies)]
                with Draft(self._space, kept, self._scanner, size, lambda: None) as draft:
                    draft.add(part.sources)
                    self._copies[save] = draft.commit(save.position, save.token, part.layout)
                return True
        return False

    def _keep_copies(self, *saves: Save | None) -> None:
        kept = {save: each for save, each in self._copies.items() if save in saves}
        if kept.keys() != self._copies.keys() and (held := self._space.open()) is not None:
            with held:
                self._space.record(held.id, [e.entry() for e in kept.values() if e.file == held.id])
        self._copies = kept

    def _write_from_memory(self, save: Save, part: Part) -> None:
        with rank_budget(self.budget, len(self._labels)) as budget:
            durable.write(self._folder, save, {self._ranks.rank: part}, budget)

    def _start(self, save: Save, write: Callable[[], None], *, by_all: bool) -> None:
        def timed() -> str | None:
            began, failure = time.monotonic(), None
            try:
                write()
            except (RaykeepError, OSError) as error:
                failure = str(error)
            pause = _TIMES_A_WRITE * (time.monotonic() - began)
            self._next_write = time.monotonic() + max(pause, _LEAST_AFTER_A_FAILURE * bool(failure))
            return failure

        self._being_written = save
        self._write = self._thread.submit(timed if by_all or self._is_the_writer else lambda: None)

    def _report(self, *, has_the_copy: bool = False, waits: bool) -> list[_Report]:
        """Hear from every rank, and note the end of a write. No rank waits long in a collective."""
        while True:
            is_over = not wait([self._write], timeout=float(waits)).not_done
            failure = self._write.result() if is_over else None
            own = _Report(has_the_copy, not is_over, time.monotonic() >= self._next_write, failure)
            reports = self._ranks.gather(own)
            if not any(each.is_writing for each in reports):
                self._after_a_write(next(filter(None, (each.failure for each in reports)), None))
            if not (waits and self._being_written):
                return reports

    def _after_a_write(self, failure: str | None) -> None:
        save, self._being_written = self._being_written, None
        if save is not None and failure is not None:
            self._warn(f"a save to the run folder failed, and will be tried again: {failure}")
            if self._is_the_writer:
                disk.remove_tree(durable.folder_of(self._folder, save))
            self._ranks.gather(None)
        elif save is not None:
            self.durable = save
            if self._is_the_writer:
                self._thread.submit(durable.remove, self._folder, before=save.position)
