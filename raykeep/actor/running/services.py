"""Builds the parts that run, copy and save a recovered actor's calls, over one open journal."""

from raykeep.actor.checking.fingerprinter import Fingerprinter
from raykeep.actor.process.actor_context import ActorContext
from raykeep.actor.recovery.earlier_replays import EarlierReplays
from raykeep.actor.recovery.recovered import Recovered
from raykeep.actor.running.executor import CallExecutor
from raykeep.actor.running.step_end import StepEnd
from raykeep.actor.saving.checkpoint_format import initial_rng_states
from raykeep.actor.saving.checkpointer import Checkpointer
from raykeep.actor.saving.copier import Copier
from raykeep.actor.saving.open_journal import OpenJournal
from raykeep.actor.saving.save_scheduler import GroupSaveScheduler, SaveScheduler
from raykeep.replay.payload_files import PayloadWriter
from raykeep.replay.records import Record
from raykeep.replay.writer import JournalWriter
from raykeep.state import rng
from raykeep.store.folder import History
from raykeep.store.journal import Journal
from raykeep.store.pulse import IDLE
from raykeep.store.states import Check


class Services:
    def __init__(
        self, context: ActorContext, history: History, journal: Journal, recovered: Recovered
    ) -> None:
        self._context = context
        self.recovered = recovered
        state = recovered.state
        payloads = PayloadWriter(journal, context.launch.folder.payload_pool, context.lease)
        self.writer = JournalWriter(journal, payloads, state, recovered.cost, context.outbox)
        is_behind = recovered.check != Check.IDENTICAL
        fingerprinter = Fingerprinter(context.user_object, state, is_behind=is_behind)
        opened = OpenJournal(history, self.writer, fingerprinter, context.version_store(history))
        self._opened = opened
        self.checkpointer = Checkpointer(context, opened, recovered.newest)
        mid_step = EarlierReplays(context).trust_mid_step()
        copier = Copier(context, opened, recovered.copies, mid_step=mid_step)
        if recovered.check == Check.ROUNDING:
            copier.owe()
        scheduler = GroupSaveScheduler if context.identity.size else SaveScheduler
        self.saves = scheduler(context, opened, self.checkpointer, copier)
        self.executor = CallExecutor(context, opened, self.saves, recovered)
        self.step_end = StepEnd(context, opened, self.saves)

    def begin(self) -> None:
        """Undo what a call that was cut off has left, and run `__init__` if it has never run."""
        context, recovered, state = self._context, self.recovered, self.recovered.state
        versions = self._opened.version_store
        context.gone_callers.forgetters["executor"] = self.executor.forget
        for caller in state.answer_cache.floors:
            context.gone_callers.add(caller)
        self._journal_abandoned_calls()
        context.outbox.resume_from(state.sent)
        if recovered.intent is None:
            versions.drop_from(state.version_pins.published)
        if recovered.unknown_from is not None and context.identity.rank == 0:
            versions.drop_from(recovered.unknown_from, joint=True)  # its call is made again
        if not state.setup_calls.setups:
            if context.is_rehearsal(self._opened.history) and recovered.intent is None:
                rng.restore(initial_rng_states(context.folder.history, context.launch.budget))
            context.pulse.between_calls("in __init__")
            self.executor.run_init()
        context.pulse.between_calls(IDLE)

    def _journal_abandoned_calls(self) -> None:
        """Record the calls that were undone on every rank, so that a later launch knows of them."""
        abandoned, recovered = self._context.peers.abandoned, self.recovered
        for call_id in abandoned.keys() - recovered.state.abandoned:
            note = Record("note", abandons=call_id)
            if recovered.intent is not None and recovered.intent.call_id == call_id:
                recovered.intent, note.sent = None, list(abandoned[call_id].sent)
            self.writer.append(note)
            if self._context.identity.rank == 0:
                published = recovered.state.version_pins.published
                self._opened.version_store.drop_from(published, joint=True)
