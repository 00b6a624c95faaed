"""Brings one process of an actor to where it can take calls. It runs on the user's thread."""

from collections.abc import Callable

from raykeep.actor.checkpointer import initial_rng_states
from raykeep.actor.executor import CallExecutor
from raykeep.actor.parts import Parts, Process, open_parts
from raykeep.actor.recovery import Recovered, recover
from raykeep.actor.user_object import UserObject
from raykeep.errors import RaykeepError
from raykeep.replay.resize import Resize
from raykeep.replay.state import Record
from raykeep.state import rng
from raykeep.store import documents
from raykeep.store.actor_records import IDLE
from raykeep.store.folder import Owner


class ActorLifecycle:
    keeper: CallExecutor

    def __init__(self, process: Process, on_restored: Callable[[Recovered], None]) -> None:
        self._process = process
        self._on_restored = on_restored
        self._folder = process.launch.folder.actor(process.identity.name, process.identity.rank)
        self._owner = Owner(process.launch.number, process.identity.size)

    def must_rehearse(self) -> bool:
        """For an actor of a resumed run: whether the driver has yet to enter `run.steps`."""
        owner = self._folder.owner
        return self._process.coordinator.first(lambda: documents.read(Owner, owner) != self._owner)

    def start(self, performer: UserObject, *, rehearsal: bool) -> str:
        """Returns what was done."""
        parts = open_parts(self._process, performer, rehearsal=rehearsal)
        recovered = recover(parts)
        self._take_up(parts, recovered)
        self._on_restored(recovered)
        return recovered.summary()

    def rewind(self, position: int, size_then: int) -> list[str]:
        """Leave the rehearsal for the real history, as it was at the mark. Returns warnings."""
        process, old = self._process, self.keeper.parts
        if not old.is_rehearsal:
            return []
        old.saver.wait()
        old.journal.close()
        resize = Resize(size_then, self.keeper.book) if size_then != process.identity.size else None
        parts = open_parts(
            process, old.performer, rehearsal=False, rewind_to=position, resized=bool(resize)
        )
        recovered = recover(parts, resize)
        recovered.book.forget_passing_callers()
        self._take_up(parts, recovered)
        warnings = recovered.warnings()
        if resize is not None:
            warnings += self._save_at_new_size(resize, position)

        def own() -> None:
            process.lease.write(self._folder.owner, documents.encode(self._owner) + b"\n")
            process.lease.remove(old.history.path)

        process.coordinator.first(own)
        parts.performer.live_objects.let_go()
        self._on_restored(recovered)
        return warnings

    def _save_at_new_size(self, resize: Resize, position: int) -> list[str]:
        """So that no recovery has to go back past this point, where its journals begin."""
        parts, identity = self.keeper.parts, self._process.identity
        path = parts.history.checkpoint(position)
        warnings = resize.warnings(path, identity.size) if identity.rank == 0 else []
        self.keeper.append(Record("note", resized=True))
        if not self.keeper.saves.on_demand():
            raise RaykeepError(f"{identity.name} cannot save at its new size: {parts.saver.error}")
        return warnings

    def _take_up(self, parts: Parts, recovered: Recovered) -> None:
        book = recovered.book
        parts.saver.newest = recovered.position
        self.keeper = CallExecutor(parts, book)
        self._note_abandoned(parts, recovered)
        if recovered.intent is None:
            parts.shelf.drop_from(book.published)
        if not book.setups:
            if parts.is_rehearsal and recovered.intent is None:
                rng.restore(initial_rng_states(self._folder.history, parts.launch.budget))
            parts.pulse.between_calls("in __init__")
            self.keeper.initialise()
        parts.pulse.between_calls(IDLE)

    def _note_abandoned(self, parts: Parts, recovered: Recovered) -> None:
        """The journal must tell of these itself, to a later launch."""
        abandoned = parts.peers.abandoned if parts.peers else {}
        for call_id in abandoned.keys() - recovered.book.abandoned:
            note, intent = Record("note", abandons=call_id), recovered.intent
            if intent is not None and intent.header and intent.header.call_id == call_id:
                recovered.intent, note.sent = None, list(abandoned[call_id].sent)
            self.keeper.append(note)
            parts.outbox.counts |= recovered.book.sent
            if parts.identity.rank == 0:
                parts.shelf.drop_from(recovered.book.published, joint=True)
