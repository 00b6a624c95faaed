"""Starts an actor's saves, between calls on the user's thread."""

from collections.abc import Callable

import ray

from raykeep.actor.parts import Parts
from raykeep.distributed.coordinator import RankFailed
from raykeep.replay.state import Record, ReplayState
from raykeep.state.capture import Capture, Unsaveable, capture
from raykeep.state.live_objects import kept_attributes
from raykeep.state.plain_values import plain_hashes
from raykeep.store.actor_records import SAVING

_REPLY_TIMEOUT = 1.0


class SaveScheduler:
    """A lone actor can save after any call."""

    def __init__(self, parts: Parts, book: ReplayState, append: Callable[[Record], None]) -> None:
        self._parts = parts
        self._saver = parts.saver
        self._book = book
        self._append = append

    def before_call(self) -> None:
        if self._owes_first_save() and self._saver.may_try():
            self.at_once()

    def after_call(self) -> None:
        if self._saver.is_due(at_step_end=False):
            self._try()

    def at_step_end(self) -> None:
        if self._saver.is_due(at_step_end=True):
            self._try()

    def at_once(self) -> None:
        self._blocking()

    def check(self) -> Unsaveable | None:
        """Finds an attribute that cannot be saved when it first appears, not hours later."""
        try:
            self._capture()
        except Unsaveable as error:
            return error
        return None

    def on_demand(self) -> bool | None:
        """Whether the save succeeded. None if it must first wait for replies."""
        self._saver.wait()
        self.align()
        if self._saver.newest != self._parts.journal.position:
            try:
                if not self._begin():
                    return None
            except OSError as error:
                self._saver.put_off(error)
            self._saver.wait()
        return self._saver.newest == self._parts.journal.position

    def align(self) -> None:
        """Bring the ranks' journals to one position, which can then name a checkpoint or a mark."""
        journal = self._parts.journal
        furthest = self._parts.coordinator.agree(lambda: journal.position, lambda ranks: max(ranks))
        for _ in range(journal.position, furthest):
            self._append(Record("note"))

    def _owes_first_save(self) -> bool:
        """Nothing says that `__init__` and the setup calls would build the same again."""
        unsaved = next(reversed(self._book.setups)) >= self._saver.newest
        return unsaved and not self._parts.is_rehearsal

    def _blocking(self) -> None:
        with self._parts.pulse.meanwhile(SAVING):
            self._try()
            self._saver.wait()

    def _try(self) -> None:
        try:
            if not self._begin():
                self._saver.put_off()
        except (Unsaveable, OSError, RankFailed) as error:
            self._saver.put_off(error)

    def _capture(self) -> Capture:
        performer = self._parts.performer
        state = capture(performer.actor, performer.live_objects)
        for key, placed in state.placed.items() if not self._parts.coordinator.size else ():
            if placed.shape != state.sources[key].shape:
                raise Unsaveable(
                    f"{key} is sharded over several processes; create them with `.group(...)`"
                )
        return state

    def _begin(self) -> bool:
        parts, coordinator = self._parts, self._parts.coordinator
        self._saver.wait()
        # Replay makes an unanswered call again, which a checkpoint could not.
        if unanswered := parts.outbox.unanswered():
            ray.wait(unanswered, num_returns=len(unanswered), timeout=_REPLY_TIMEOUT)
            if replies := parts.outbox.arrived():
                self._append(Record("note", replies=replies))
        if coordinator.agree(lambda: bool(parts.outbox.unanswered()), any):
            return False
        self.align()
        with parts.pulse.meanwhile(SAVING):
            state = coordinator.each(self._capture)
        coordinator.each(parts.journal.start_segment)
        changed, shown = self._changed(state), parts.pulse.saving_in_the_background()
        self._saver.begin(parts.journal.position, self._book, state, changed, shown)
        return True

    def _changed(self, state: Capture) -> dict[str, str | None]:
        return {}


class GroupSaveScheduler(SaveScheduler):
    """A group's ranks can save only when they have met, which they do at a step's end.

    Even listing the state waits for that, since a `state_dict` may hold collectives.
    """

    _owed = False
    _unchecked = False

    def before_call(self) -> None:
        pass

    def after_call(self) -> None:
        pass

    def at_once(self) -> None:
        self._owed = True

    def check(self) -> None:
        self._unchecked = True

    def at_step_end(self) -> None:
        saver = self._saver

        def votes() -> tuple[bool, ...]:
            urgent = self._owed or self._owes_first_save()
            return self._unchecked, not saver.may_try(), urgent, saver.is_due(at_step_end=True)

        unchecked, busy, urgent, due = self._parts.coordinator.agree(
            votes, lambda ranks: [any(column) for column in zip(*ranks, strict=True)]
        )
        if unchecked:
            self._parts.coordinator.each(self._capture)
            self._unchecked = False
        if urgent and not busy:
            self._owed = False
            self._blocking()
        elif due and not busy:
            self._try()

    def _changed(self, state: Capture) -> dict[str, str | None]:
        """For a resume at another size, which reports the attributes in which ranks differed."""
        attributes = kept_attributes(self._parts.performer.actor)
        return plain_hashes({n: v for n, v in attributes.items() if n not in state.unchanged})
