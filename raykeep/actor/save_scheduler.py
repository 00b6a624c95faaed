"""Chooses the moments between calls at which an actor saves, and captures its state there."""

import ray

from raykeep.actor.checkpointer import Checkpointer
from raykeep.actor.user_object import UserObject
from raykeep.calls.outbox import Outbox
from raykeep.distributed.coordinator import Coordinator, RankFailed
from raykeep.replay.records import Record
from raykeep.replay.writer import JournalWriter
from raykeep.state.attributes import kept_attributes
from raykeep.state.capture import Capture, Unsaveable, capture
from raykeep.state.plain_values import plain_hashes
from raykeep.store.pulse import SAVING, PulseWriter

_REPLY_TIMEOUT = 1.0


class SaveScheduler:
    """For a lone actor, which can save after any call. It runs on the user's thread."""

    def __init__(
        self,
        user_object: UserObject,
        writer: JournalWriter,
        checkpointer: Checkpointer,
        *,
        outbox: Outbox,
        coordinator: Coordinator,
        pulse: PulseWriter,
        is_rehearsal: bool,
    ) -> None:
        self._user_object = user_object
        self._writer = writer
        self._checkpointer = checkpointer
        self._outbox = outbox
        self._coordinator = coordinator
        self._pulse = pulse
        self._is_rehearsal = is_rehearsal

    def before_call(self) -> None:
        if self._setup_is_unsaved() and self._checkpointer.can_start():
            self.save_soon()

    def after_call(self) -> None:
        if self._checkpointer.is_due(at_step_end=False):
            self._try_to_start()

    def at_step_end(self) -> None:
        if self._checkpointer.is_due(at_step_end=True):
            self._try_to_start()

    def wait(self) -> None:
        """Wait for a background save, which reads the live tensors, before they change."""
        self._checkpointer.wait()

    def save_soon(self) -> None:
        """Save at the first moment that allows it. For a lone actor that is now."""
        self._save_and_wait()

    def check_state(self) -> Unsaveable | None:
        """Find an attribute that cannot be saved when it first appears, and not hours later."""
        try:
            self._capture()
        except Unsaveable as error:
            return error
        return None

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
        with self._pulse.meanwhile(SAVING):
            self._try_to_start()
            self.wait()

    def _try_to_start(self) -> None:
        try:
            if not self._start():
                self._checkpointer.back_off()
        except (Unsaveable, OSError, RankFailed) as error:
            self._checkpointer.back_off(error)

    def _capture(self) -> Capture:
        captured = capture(self._user_object.actor, self._user_object.live_objects)
        if not self._coordinator.size:
            for key, placed in captured.placed.items():
                if placed.shape != captured.sources[key].shape:
                    raise Unsaveable(
                        f"{key} is sharded over several processes; create them with `.group(...)`"
                    )
        return captured

    def _start(self) -> bool:
        """Start a background save. False while a call to another actor is unanswered."""
        coordinator, writer, outbox = self._coordinator, self._writer, self._outbox
        self.wait()
        # Replay makes an unanswered call again, which a checkpoint could not.
        if unanswered := outbox.unanswered():
            ray.wait(unanswered, num_returns=len(unanswered), timeout=_REPLY_TIMEOUT)
            if replies := outbox.arrived():
                writer.append(Record("note", replies=replies))
        if coordinator.agree(lambda: bool(outbox.unanswered()), any):
            return False
        writer.align(coordinator)
        with self._pulse.meanwhile(SAVING):
            captured = coordinator.on_each_rank(self._capture)
        coordinator.on_each_rank(writer.journal.start_segment)
        changed = self._changed_attributes(captured)
        self._checkpointer.start(writer.position, writer.state, captured, changed)
        return True

    def _changed_attributes(self, captured: Capture) -> dict[str, str | None]:
        return {}


class GroupSaveScheduler(SaveScheduler):
    """For a rank, which can save only at a barrier with its peers, as at a step's end.

    Even a check of the state waits for that, since a `state_dict` may hold collectives.
    """

    _save_is_urgent = False
    _is_unchecked = False

    def before_call(self) -> None:
        pass

    def after_call(self) -> None:
        pass

    def save_soon(self) -> None:
        self._save_is_urgent = True

    def check_state(self) -> None:
        self._is_unchecked = True

    def at_step_end(self) -> None:
        checkpointer = self._checkpointer

        def vote() -> tuple[bool, ...]:
            urgent = self._save_is_urgent or self._setup_is_unsaved()
            busy, due = not checkpointer.can_start(), checkpointer.is_due(at_step_end=True)
            return self._is_unchecked, busy, urgent, due

        unchecked, busy, urgent, due = self._coordinator.agree(
            vote, lambda votes: [any(column) for column in zip(*votes, strict=True)]
        )
        if unchecked:
            self._coordinator.on_each_rank(self._capture)
            self._is_unchecked = False
        if urgent and not busy:
            self._save_is_urgent = False
            self._save_and_wait()
        elif due and not busy:
            self._try_to_start()

    def _changed_attributes(self, captured: Capture) -> dict[str, str | None]:
        """Hash the plain attributes, for a resume at another size to say where ranks differed."""
        attributes = kept_attributes(self._user_object.actor)
        return plain_hashes({n: v for n, v in attributes.items() if n not in captured.unchanged})
