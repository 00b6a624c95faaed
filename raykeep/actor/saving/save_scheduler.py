"""Chooses the moments between calls at which an actor saves, and captures its state there."""

import time
from collections.abc import Collection
from functools import partial

import ray

from raykeep.actor.process.actor_context import ActorContext
from raykeep.actor.process.control import Snapshot
from raykeep.actor.saving.checkpointer import Checkpointer
from raykeep.actor.saving.copier import Copier
from raykeep.actor.saving.open_journal import OpenJournal
from raykeep.actor.saving.saved_state import Saved, capture_whole, part_of, require_whole
from raykeep.calls.methods import Kind
from raykeep.calls.serialization import has_pending_refs
from raykeep.check.plan import Plan
from raykeep.distributed.coordinator import RankFailed
from raykeep.replay.records import Record
from raykeep.state.capture import Unsaveable
from raykeep.state.proof import prove

_REPLY_TIMEOUT = 1.0


class SaveScheduler:
    """For a lone actor, which can save after any call. It runs on the user's thread."""

    _save_is_urgent = False

    def __init__(
        self,
        context: ActorContext,
        journal: OpenJournal,
        checkpointer: Checkpointer,
        copier: Copier,
    ) -> None:
        self._context = context
        self._user_object = context.user_object
        self._writer = journal.writer
        self.checkpointer = checkpointer
        self.copier = copier
        self._fingerprinter = journal.fingerprinter
        self._coordinator = context.coordinator
        self._is_rehearsal = context.is_rehearsal(journal.history)
        self._is_unproven = False  # that the state would load
        self._checked_methods: set[str] = set()
        self.waits_for = ""  # what has kept the last save from starting

    def before_call(self) -> None:
        if self._setup_is_unsaved() and self.checkpointer.can_start():
            self.save_soon()

    def after_call(self) -> None:
        if self._is_due(at_step_end=False):
            self._try_to_start(may_copy=True)

    def _is_due(self, *, at_step_end: bool) -> bool:
        """A rehearsal's state is about to be replaced, so only a full journal has it saved."""
        checkpointer, copier = self.checkpointer, self.copier
        is_due = checkpointer.is_urgent()
        if not is_due and not self._is_rehearsal:
            is_due = checkpointer.is_overdue(at_step_end=at_step_end, has_copies=copier.has_copies)
            is_due |= at_step_end and copier.is_lacking and checkpointer.hides_behind_a_step()
        return is_due and checkpointer.can_start()

    def at_step_end(self, snapshot: Snapshot | None) -> bool | None:
        """Save if that is due. Returns whether this position has a checkpoint, or soon will.

        None if the save for a snapshot must first wait for something.
        """
        checkpointer, for_snapshot = self.checkpointer, snapshot is not None

        def vote() -> tuple[bool, ...]:
            urgent = self._save_is_urgent or self._setup_is_unsaved()
            busy, due = not checkpointer.can_start(), self._is_due(at_step_end=True)
            due |= checkpointer.would_free_versions()
            from_a_copy = checkpointer.is_saving_a_copy()
            losses, actor = self._user_object.losses, self._user_object.actor
            self._is_unproven |= losses.has_news_at_step_end(actor)
            return self._is_unproven, busy, urgent, due, not checkpointer.is_saved(), from_a_copy

        unproven, busy, urgent, due, unsaved, from_a_copy = self._coordinator.agree(
            vote, lambda votes: [any(column) for column in zip(*votes, strict=True)]
        )
        if unproven:
            self._prove()
        if snapshot is Snapshot.NEEDED and from_a_copy:  # which may yet fail
            checkpointer.wait()
            unsaved = self._coordinator.agree(lambda: not checkpointer.is_saved(), any)
        if unsaved and (for_snapshot or ((urgent or due) and not busy)):
            has_started = self._try_to_start(may_copy=snapshot is not Snapshot.NEEDED)
            self._save_is_urgent &= not has_started
            if urgent:
                checkpointer.wait()
            if has_started is None and for_snapshot:
                return None
        return checkpointer.is_saved()

    def save_soon(self) -> None:
        """Save at the first moment that allows it. For a lone actor that is now."""
        self._try_to_start(may_copy=False)
        self.checkpointer.wait()

    def check_if_due(self, record: Record, methods: Collection[str] = ()) -> Unsaveable | None:
        """Prove that the state loads: after a setup, a method's first change, or a new shape."""
        has_changed = record.fingerprint != {} or bool(record.digest)
        methods = methods or [record.method]
        is_first = has_changed and not self._checked_methods.issuperset(methods)
        if self._fingerprinter.take_new_shape() or is_first or record.kind == Kind.SETUP:
            self._checked_methods.update(methods)
            return self.check_state()
        return None

    def check_state(self) -> Unsaveable | None:
        """Find an attribute that would not load when it first appears, and not hours later.

        The step's end raises the error again, as nobody may be waiting for this call.
        """
        self._is_unproven = True
        try:
            self._prove()
        except Unsaveable as error:
            return error
        return None

    def _prove(self) -> None:
        actor, live_objects = self._user_object.actor, self._user_object.live_objects
        coordinator, budget = self._coordinator, self._context.launch.budget

        def plan() -> Plan | None:
            captured, plan = prove(actor, live_objects, budget, is_rank=coordinator.size > 0)
            require_whole(captured, coordinator)
            return plan

        losses = self._user_object.losses
        # All ranks or none, as a `state_dict` may gather.
        with self._context.pulse.held_by_a_save():
            if coordinator.agree(partial(losses.suspects_a_loss, actor, plan), any):
                coordinator.on_each_rank(partial(losses.confirm, actor, plan))
        self._is_unproven = False

    def save_now(self) -> bool | None:
        """Save, and say whether that succeeded. None if it must first wait for replies."""
        self.checkpointer.wait()
        self._writer.align(self._coordinator)
        if self.checkpointer.newest != self._writer.position:
            try:
                if not self._start(may_copy=False):
                    return None
            except OSError as error:
                self.checkpointer.back_off(error)
            self.checkpointer.wait()
        return self.checkpointer.newest == self._writer.position

    def _setup_is_unsaved(self) -> bool:
        """`__init__` and the setup calls might build something else if they ran again."""
        last_setup = next(reversed(self._writer.state.setup_calls.setups))
        return last_setup >= self.checkpointer.newest and not self._is_rehearsal

    def _try_to_start(self, *, may_copy: bool) -> bool | None:
        """Say whether a save has started. None if it must first wait for something."""
        try:
            if self._start(may_copy=may_copy):
                return True
            self.checkpointer.back_off()
        except (Unsaveable, OSError, RankFailed) as error:
            self.checkpointer.back_off(error)
            return False
        return None

    def _start(self, *, may_copy: bool) -> bool:
        """Start a background save. False while a reply, or a ref in the state, is not here."""
        coordinator, writer, outbox = self._coordinator, self._writer, self._context.outbox
        self.checkpointer.wait()
        # Replay makes an unanswered call again, which a checkpoint could not.
        if unanswered := outbox.unanswered():
            ray.wait(unanswered, num_returns=len(unanswered), timeout=_REPLY_TIMEOUT)
            if replies := outbox.arrived():
                writer.append(Record("note", replies=replies))
        if coordinator.agree(lambda: bool(outbox.unanswered()), any):
            self.waits_for = f"a reply from {', '.join(outbox.awaited()) or 'another actor'}"
            return False
        began, user_object = time.monotonic(), self._user_object
        if coordinator.agree(partial(user_object.losses.has_news, user_object.actor), any):
            self._is_unproven = True  # a replay would bring back what this save is about to miss
            self._prove()
        self._context.gone_callers.look(now=True)
        writer.align(coordinator)
        with self._context.pulse.held_by_a_save():
            coordinator.on_each_rank(writer.start_segment)
            saved = (self.copier.for_a_checkpoint() if may_copy else None) or self._as_it_is()
            if saved is None:
                self.waits_for = "an ObjectRef in its state, whose task has not ended"
                return False
            self.checkpointer.start(saved, began)
        return True

    def _as_it_is(self) -> Saved | None:
        coordinator, user_object = self._coordinator, self._user_object
        captured = coordinator.on_each_rank(partial(capture_whole, user_object, coordinator))
        # Its task may need this actor, so waiting here could be waiting for ever.
        if coordinator.agree(partial(has_pending_refs, captured.skeleton, _REPLY_TIMEOUT), any):
            return None
        part = part_of(user_object, self._writer, captured, self._fingerprinter.as_saved({}))
        return Saved(part, captured.frozen, captured.sources)


class GroupSaveScheduler(SaveScheduler):
    """For a rank, which can save only at a barrier with its peers, as at a step's end.

    Even a check of the state waits for that, since a `state_dict` may hold collectives.
    """

    def before_call(self) -> None:
        pass

    def after_call(self) -> None:
        pass

    def save_soon(self) -> None:
        self._save_is_urgent = True

    def check_state(self) -> None:
        self._is_unproven = True
