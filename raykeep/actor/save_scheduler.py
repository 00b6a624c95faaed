"""Chooses the moments between calls at which an actor saves, and captures its state there."""

import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import ray

from raykeep.actor.checkpointer import Checkpointer
from raykeep.actor.gone_callers import GoneCallers
from raykeep.actor.user_object import UserObject
from raykeep.calls.outbox import Outbox
from raykeep.calls.serialization import has_pending_refs
from raykeep.distributed.coordinator import Coordinator, RankFailed
from raykeep.replay.records import Record
from raykeep.replay.writer import JournalWriter
from raykeep.state.attributes import kept_attributes
from raykeep.state.capture import Capture, Unsaveable, capture
from raykeep.state.fingerprint import samples_in
from raykeep.state.plain_values import plain_hashes
from raykeep.state.proof import prove
from raykeep.store.pulse import PulseWriter

_REPLY_TIMEOUT = 1.0


class SaveScheduler:
    """For a lone actor, which can save after any call. It runs on the user's thread."""

    _save_is_urgent = False

    def __init__(
        self,
        user_object: UserObject,
        writer: JournalWriter,
        checkpointer: Checkpointer,
        *,
        outbox: Outbox,
        coordinator: Coordinator,
        pulse: PulseWriter,
        budget: int,
        is_rehearsal: bool,
        gone_callers: GoneCallers,
    ) -> None:
        self._gone_callers = gone_callers
        self._user_object = user_object
        self._writer = writer
        self._checkpointer = checkpointer
        self._outbox = outbox
        self._coordinator = coordinator
        self._pulse = pulse
        self._budget = budget
        self._is_rehearsal = is_rehearsal
        self._is_unproven = False  # that the state would load
        self.waits_for = ""  # what has kept the last save from starting

    def before_call(self) -> None:
        if self._setup_is_unsaved() and self._checkpointer.can_start():
            self.save_soon()

    def after_call(self) -> None:
        if self._checkpointer.is_due(at_step_end=False):
            self._try_to_start()

    def before_read(self) -> None:
        if self._checkpointer.is_saving():
            with self._pulse.held_by_a_save():
                self._checkpointer.before_read()

    def at_step_end(self, *, for_snapshot: bool) -> bool | None:
        """Save if that is due. Returns whether this position has a checkpoint, or soon will.

        None if a save `for_snapshot` must first wait for something.
        """
        checkpointer = self._checkpointer

        def vote() -> tuple[bool, ...]:
            urgent = self._save_is_urgent or self._setup_is_unsaved()
            busy, due = not checkpointer.can_start(), checkpointer.is_due(at_step_end=True)
            pins, position = self._writer.state.version_pins, self._writer.position
            due |= checkpointer.is_worth(pins.needed(checkpointer.newest) - pins.needed(position))
            return self._is_unproven, busy, urgent, due, not self._is_saved()

        unproven, busy, urgent, due, unsaved = self._coordinator.agree(
            vote, lambda votes: [any(column) for column in zip(*votes, strict=True)]
        )
        if unproven:
            self._coordinator.on_each_rank(self._prove)
        if unsaved and (for_snapshot or ((urgent or due) and not busy)):
            has_started = self._try_to_start()
            self._save_is_urgent &= not has_started
            if urgent:
                self.wait()
            if has_started is None and for_snapshot:
                return None
        return self._is_saved()

    def replay_versions(self) -> frozenset[str]:
        """Return the versions that a replay from any of its checkpoints would load."""
        pins = self._writer.state.version_pins
        from_newest = pins.needed(self._checkpointer.newest)
        # A run that has gone back to a snapshot may lack those that were used before it.
        older = filter(self._checkpointer.version_store.has, pins.needed(0) - from_newest)
        return frozenset(from_newest.union(older))

    def _is_saved(self) -> bool:
        return self._checkpointer.covers(self._writer.position)

    @property
    def save_seconds(self) -> float:
        return self._checkpointer.save_seconds

    def wait(self) -> None:
        """Wait for a background save, which reads the live tensors, before they change."""
        with self._pulse.held_by_a_save() if self._checkpointer.is_saving() else nullcontext():
            self._checkpointer.wait()

    def save_soon(self) -> None:
        """Save at the first moment that allows it. For a lone actor that is now."""
        self._save_and_wait()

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
        with self._pulse.held_by_a_save():
            captured = prove(actor, live_objects, self._budget, is_rank=self._coordinator.size > 0)
        self._require_whole(captured)
        self._is_unproven = False

    def save_now(self) -> bool | None:
        """Save, and say whether that succeeded. None if it must first wait for replies."""
        self.wait()
        self._writer.align(self._coordinator)
        if self._checkpointer.newest != self._writer.position:
            try:
                if not self._start():
                    return None
            except OSError as error:
                self._checkpointer.back_off(error)
            self.wait()
        return self._checkpointer.newest == self._writer.position

    def _setup_is_unsaved(self) -> bool:
        """`__init__` and the setup calls might build something else if they ran again."""
        last_setup = next(reversed(self._writer.state.setup_calls.setups))
        return last_setup >= self._checkpointer.newest and not self._is_rehearsal

    def _save_and_wait(self) -> None:
        self._try_to_start()
        self.wait()

    def _try_to_start(self) -> bool | None:
        """Say whether a save has started. None if it must first wait for something."""
        try:
            if self._start():
                return True
            self._checkpointer.back_off()
        except (Unsaveable, OSError, RankFailed) as error:
            self._checkpointer.back_off(error)
            return False
        return None

    def _capture(self) -> Capture:
        return self._require_whole(capture(self._user_object.actor, self._user_object.live_objects))

    def _require_whole(self, captured: Capture) -> Capture:
        if not self._coordinator.size:
            for key, placed in captured.placed.items():
                if placed.shape != captured.sources[key].shape:
                    raise Unsaveable(
                        f"{key} is sharded over several processes; create them with `.group(...)`"
                    )
        return captured

    def _start(self) -> bool:
        """Start a background save. False while a reply, or a ref in the state, is not here."""
        coordinator, writer, outbox = self._coordinator, self._writer, self._outbox
        self.wait()
        # Replay makes an unanswered call again, which a checkpoint could not.
        if unanswered := outbox.unanswered():
            ray.wait(unanswered, num_returns=len(unanswered), timeout=_REPLY_TIMEOUT)
            if replies := outbox.arrived():
                writer.append(Record("note", replies=replies))
        if coordinator.agree(lambda: bool(outbox.unanswered()), any):
            self.waits_for = f"a reply from {', '.join(outbox.awaited()) or 'another actor'}"
            return False
        began = time.monotonic()
        self._gone_callers.look(now=True)
        writer.align(coordinator)
        with self._pulse.held_by_a_save():
            captured = coordinator.on_each_rank(self._capture)
            # Its task may need this actor, so waiting here could be waiting for ever.
            if coordinator.agree(partial(has_pending_refs, captured.skeleton, _REPLY_TIMEOUT), any):
                self.waits_for = "an ObjectRef in its state, whose task has not ended"
                return False
            coordinator.on_each_rank(writer.start_segment)
            state = replace(
                writer.state,
                as_saved=self._user_object.fingerprint().fingerprint,
                in_state_dicts=samples_in([each for *_, each in captured.own_states]),
            )
            changed, has_threads = (
                self._changed_attributes(captured),
                self._user_object.has_threads(),
            )
            self._checkpointer.start(
                writer.position, state, captured, changed, has_threads=has_threads, began=began
            )
        return True

    def _changed_attributes(self, captured: Capture) -> dict[str, str | None]:
        return {}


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

    def _changed_attributes(self, captured: Capture) -> dict[str, str | None]:
        """Hash the plain attributes, for a resume at another size to say where ranks differed."""
        attributes = kept_attributes(self._user_object.actor)
        return plain_hashes({n: v for n, v in attributes.items() if n not in captured.unchanged})
