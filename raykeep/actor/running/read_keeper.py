"""Journals or saves what read-only calls have changed, where that has no call's record of its own.

That is so for calls that have overlapped, and for those that a later look has found out.
"""

import time
from collections import Counter
from collections.abc import Collection

from raykeep.actor.checking.read_check import Depth, Keep, Plan, ReadCheck
from raykeep.actor.process.actor_context import ActorContext
from raykeep.actor.process.waits import warn_once
from raykeep.actor.running.overlap import Call, Overlap
from raykeep.actor.running.read_answers import ReadAnswers
from raykeep.actor.saving.open_journal import OpenJournal
from raykeep.actor.saving.save_scheduler import SaveScheduler
from raykeep.calls.messages import Outcome
from raykeep.replay.records import Record
from raykeep.state import rng

_SAVES_BEFORE_A_WORD = 3


class ReadKeeper:
    def __init__(self, context: ActorContext, journal: OpenJournal, saves: SaveScheduler) -> None:
        self._context = context
        self._writer = journal.writer
        self._fingerprinter = journal.fingerprinter
        self._saves = saves
        self.answers = ReadAnswers(journal.writer, several_nodes=context.watchdog.spans_nodes())
        self.check = ReadCheck(journal.fingerprinter)
        self.overlap = Overlap(self.check, self._journal_overlapped, self._answer_overlapped)
        self._saves_by_change: Counter[str] = Counter()

    def before_a_call(self, method: str, *, can_replay: bool, may_journal: bool = True) -> Plan:
        plan = self.check.plan(method, can_replay=can_replay)
        depth = self.check.depth_before(method, plan)
        if depth and may_journal and not self.overlap.under_way:
            self._look_between_calls(depth)
        if self.check.is_suspect(method):
            self._saves.checkpointer.before_change()
        else:
            self._saves.checkpointer.before_read()
        return plan

    def at_step_end(self) -> None:
        """Compare every byte if a read-only call has gone unchecked. It is due at a step's end."""
        if self._fingerprinter.is_behind:  # so the step's own record gets a digest
            self.check.forget_unchecked()
        elif self.check.has_unchecked:
            self._look_between_calls(Depth.DIGEST)

    def after_pushing_again(self, methods: Collection[str]) -> None:
        self.check.pass_over(methods)
        self._look_between_calls(Depth.FINGERPRINT)

    def _look_between_calls(self, depth: Depth) -> None:
        keep = self.check.between_calls(note := Record("note"), depth)
        note.unchecked = self.check.has_unchecked
        if note.fingerprint or note.digest:
            self.answers.journal()
        self._writer.append(note)
        if self._fingerprinter.take_new_shape() or keep is Keep.SAVE:
            self._saves.checkpointer.before_change()
            self._saves.check_state()  # whose error the step's end raises
        if keep is Keep.SAVE:
            self.save()

    def save(self) -> None:
        self._saves_by_change[change := self.check.last_large_change] += 1
        if self._saves_by_change[change] == _SAVES_BEFORE_A_WORD:
            name = self._context.identity.group
            text = (
                f"{name}: {change} again and again, and as no replay can repeat that, the actor "
                "saves a checkpoint each time. Make it transient, or change it in an undecorated "
                "method"
            )
            warn_once(self._context.launch, name, text, "readonly")
        self._saves.checkpointer.wait()  # or a group would put it off at the step's end
        self._saves.save_soon()

    def judge_amid_others(self, record: Record, call: Call) -> Keep:
        """Judge a plain method's call, which cannot wait for the `async` ones under way."""
        if (has_changed := self.overlap.has_changed(call)) is False:
            return Keep.NOTHING
        self.check.pass_over([record.method])
        if has_changed:
            self.overlap.release()
            self.check.amid_others(record, [record.method])
        return Keep.UNCHECKED

    def _answer_overlapped(self, call: Call, is_checked: bool) -> None:
        if not is_checked:
            self.check.pass_over([call.header.method])
            self._writer.append(Record("note", unchecked=True))
        if call.outcome is not None:
            self.answers.keep(call.header, call.outcome)

    def _journal_overlapped(self, calls: list[Call]) -> None:
        """Journal what these calls have changed in one record, which has their outcomes too."""
        note = Record("note", seconds=time.perf_counter() - min(each.began for each in calls))
        plans = {each.header.method: each.plan for each in calls}
        self._fingerprinter.forget_the_last()
        if is_half_changed := self.overlap.is_half_changed:
            keep = Keep.UNCHECKED
            self.check.pass_over(plans)
            self.check.amid_others(note, plans)
        else:
            keep = self.check.after(note, plans, can_replay=False)
        note.seconds, error = 0.0, None
        if has_changed := bool(note.fingerprint or note.digest):
            self._saves.checkpointer.before_change()
            self.answers.journal()
            error = None if is_half_changed else self._saves.check_if_due(note, plans)
            note.after = rng.changes(rng.capture(), self._writer.state.generators)
        for call in calls:
            if call.outcome is not None and has_changed:
                call.outcome = Outcome.raising(call.header, error) if error else call.outcome
                note.answers.append((call.header, call.outcome.for_journal()))
        if keep is not Keep.NOTHING:
            self._writer.append(marked(note, keep))
        for call in () if has_changed else calls:
            self._answer_overlapped(call, is_checked=True)
        if keep is Keep.SAVE:
            self.save()


def marked(record: Record, keep: Keep) -> Record:
    """Note whether a read-only call is unchecked, and leave out a look that tells nothing."""
    record.unchecked = keep is Keep.UNCHECKED
    if keep is Keep.NOTHING or (record.unchecked and not record.fingerprint):
        record.fingerprint = record.digest = None
    return record
