"""Does an actor's part of committing a step: it syncs its journal, and saves if that is due."""

from raykeep.actor.process.actor_context import ActorContext
from raykeep.actor.process.control import JournalEnd, NotYet, PrepareCommit, Readings
from raykeep.actor.saving.open_journal import OpenJournal
from raykeep.actor.saving.save_scheduler import SaveScheduler
from raykeep.distributed.pace import Pace
from raykeep.replay.records import Record
from raykeep.state.nan_weights import nan_weight
from raykeep.store.journal import segments
from raykeep.util import gpu_memory
from raykeep.weights import versions


class StepEnd:
    def __init__(self, context: ActorContext, journal: OpenJournal, saves: SaveScheduler) -> None:
        self._context = context
        self._writer = journal.writer
        self._fingerprinter = journal.fingerprinter
        self._saves = saves
        self._pace: Pace | None = None  # of a rank, in the last step

    def prepare_commit(self, message: PrepareCommit) -> JournalEnd | NotYet:
        """Answer the driver, which asks again until no actor has calls of its own under way."""
        writer, coordinator, outbox = self._writer, self._context.coordinator, self._context.outbox
        if not coordinator.barrier(message.barrier):
            return NotYet("its other ranks")
        if message.snapshot is None:
            self._saves.before_call()
        self._journal_the_end(message.step)
        is_quiet = outbox.has_been_quiet()
        saved: bool | None = False
        if coordinator.agree(lambda: is_quiet, all):
            saved = self._saves.at_step_end(message.snapshot)
        if not is_quiet:
            return NotYet(f"its calls to {', '.join(outbox.awaited()) or 'other actors'}")
        pins = writer.state.version_pins
        pins.release(segments(writer.journal.folder)[0])
        needed = pins.needed(writer.position) | versions.held_in_this_process()
        needed.update(*(each.versions for each in writer.state.pushes.values()))
        return JournalEnd(
            position=writer.position,
            versions=needed,
            replay_versions=self._saves.checkpointer.replay_versions(),
            stateless=self._context.user_object.is_stateless(),
            saved=bool(saved),
            save_seconds=self._saves.checkpointer.save_seconds,
            save_waits_for=self._saves.waits_for if saved is None else "",
        )

    def readings(self) -> Readings:
        nan = nan_weight(self._context.user_object.actor, self._writer.state.fingerprint)
        return Readings(self._context.watchdog.memory_usage(), gpu_memory.usages(), nan, self._pace)

    def _journal_the_end(self, step: int) -> None:
        context, writer = self._context, self._writer
        note = Record("note", replies=context.outbox.arrived(), step=step)
        note.effects = context.plain_calls.settled()
        has_news = bool(note.replies or note.effects) or self._fingerprinter.is_behind
        has_news |= writer.position not in writer.state.marks.values()
        has_news = context.coordinator.agree(lambda: has_news, any)
        self._pace = context.peers.pace(step)
        if has_news:
            writer.align(context.coordinator)
            self._saves.copier.append_step_end(note)
            context.peers.passed_barrier(writer.position)
        writer.sync()
