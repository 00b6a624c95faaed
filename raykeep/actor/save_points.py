"""Starts an actor's saves, between calls on the user's thread."""

from collections.abc import Callable

import ray

from raykeep.actor.book import Book, Record
from raykeep.actor.capture import Unsaveable, capture
from raykeep.actor.parts import Parts

_REPLY_PATIENCE = 1.0


class SavePoints:
    def __init__(self, parts: Parts, book: Book, append: Callable[[Record], None]) -> None:
        self._parts = parts
        self._saver = parts.saver
        self._book = book
        self._append = append

    def on_demand(self) -> bool | None:
        """Whether the save succeeded. None if it must first wait for replies."""
        self._saver.wait()
        if self._saver.newest != self._parts.journal.position:
            try:
                if not self._begin():
                    return None
            except OSError as error:
                self._saver.put_off(error)
            self._saver.wait()
        return self._saver.newest == self._parts.journal.position

    def after_setup(self) -> None:
        """Nothing says that `__init__` and the setup calls would build the same again."""
        unsaved = next(reversed(self._book.setups)) >= self._saver.newest
        if unsaved and not self._parts.is_rehearsal and self._saver.may_try():
            self.blocking()

    def if_due(self, *, at_step_end: bool) -> None:
        if self._saver.is_due(at_step_end=at_step_end):
            self._try()

    def blocking(self) -> None:
        with self._parts.pulse.meanwhile("while saving"):
            self._try()
            self._saver.wait()

    def _try(self) -> None:
        try:
            if not self._begin():
                self._saver.put_off()
        except (Unsaveable, OSError) as error:
            self._saver.put_off(error)

    def _begin(self) -> bool:
        parts = self._parts
        self._saver.wait()
        # Replay makes an unanswered call again, which a checkpoint could not.
        if unanswered := parts.outbox.unanswered():
            ray.wait(unanswered, num_returns=len(unanswered), timeout=_REPLY_PATIENCE)
            if replies := parts.outbox.arrived():
                self._append(Record("note", replies=replies))
            if parts.outbox.unanswered():
                return False
        with parts.pulse.meanwhile("while saving"):
            state = capture(parts.performer.actor, parts.performer.anchors)
        parts.journal.start_segment()
        self._saver.begin(parts.journal.position, self._book, state)
        return True
