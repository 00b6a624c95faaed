"""Does an actor's part of committing a step: it syncs its journal, and saves if that is due."""

from collections.abc import Callable

from raykeep.actor.checking.fingerprinter import Fingerprinter
from raykeep.actor.process.control import MemoryUsage, PrepareCommit, PrepareResult
from raykeep.actor.process.user_object import UserObject
from raykeep.actor.saving.copier import Copier
from raykeep.actor.saving.save_scheduler import SaveScheduler
from raykeep.calls.outbox import Outbox
from raykeep.distributed.coordinator import Coordinator
from raykeep.distributed.peers import Peers
from raykeep.replay.effects import PlainCalls
from raykeep.replay.records import Record
from raykeep.replay.writer import JournalWriter
from raykeep.state.nan_weights import nan_weight
from raykeep.store.journal import segments
from raykeep.weights import versions


class StepEnd:
    def __init__(
        self,
        user_object: UserObject,
        writer: JournalWriter,
        saves: SaveScheduler,
        *,
        fingerprinter: Fingerprinter,
        copier: Copier,
        outbox: Outbox,
        plain_calls: PlainCalls,
        coordinator: Coordinator,
        peers: Peers,
    ) -> None:
        self._user_object = user_object
        self._writer = writer
        self._saves = saves
        self._fingerprinter = fingerprinter
        self._copier = copier
        self._outbox = outbox
        self._plain_calls = plain_calls
        self._coordinator = coordinator
        self._peers = peers

    def prepare_commit(
        self, message: PrepareCommit, measure: Callable[[], MemoryUsage]
    ) -> PrepareResult:
        """Answer the driver, which asks again until every actor's result is `quiet`."""
        writer, coordinator = self._writer, self._coordinator
        if not coordinator.barrier(message.barrier):
            return PrepareResult(0, False, set(), False, measure(), waits_for="its other ranks")
        if message.snapshot is None:
            self._saves.before_call()
        note = Record("note", replies=self._outbox.arrived(), step=message.step)
        note.effects = self._plain_calls.settled()
        has_news = (
            bool(note.replies or note.effects) or writer.position not in writer.state.marks.values()
        )
        has_news |= self._fingerprinter.is_behind
        has_news = coordinator.agree(lambda: has_news, any)
        pace = self._peers.pace(message.step)
        if has_news:
            writer.align(coordinator)
            self._copier.append_step_end(note)
            self._peers.passed_barrier(writer.position)
        writer.sync()
        quiet = self._outbox.has_been_quiet()
        saved: bool | None = False
        if coordinator.agree(lambda: quiet, all):
            saved = self._saves.at_step_end(message.snapshot)
        waits_for = self._saves.waits_for if saved is None else ""
        if not quiet:
            waits_for = f"its calls to {', '.join(self._outbox.awaited()) or 'other actors'}"
        pins = writer.state.version_pins
        pins.release(segments(writer.journal.folder)[0])
        needed = pins.needed(writer.position) | versions.held_in_this_process()
        needed.update(*(each.versions for each in writer.state.pushes.values()))
        stateless = self._user_object.is_stateless()
        return PrepareResult(
            writer.position,
            quiet,
            needed,
            stateless,
            measure(),
            saved,
            self._saves.save_seconds,
            waits_for,
            nan_weight=nan_weight(self._user_object.actor, writer.state.fingerprint),
            pace=pace,
            replay_versions=self._saves.replay_versions(),
        )
