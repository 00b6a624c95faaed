"""Brings one process of an actor to where it can take calls. It runs on the user's thread."""

from collections.abc import Callable

from raykeep.actor import generators
from raykeep.actor.book import Record
from raykeep.actor.keeper import Keeper
from raykeep.actor.parts import Parts, Process, open_parts
from raykeep.actor.performer import Performer
from raykeep.actor.recovery import Recovered, recover
from raykeep.actor.resize import Resize
from raykeep.actor.saver import first_generators
from raykeep.errors import RaykeepError
from raykeep.store import documents
from raykeep.store.folder import Owner
from raykeep.store.processes import IDLE


class Incarnation:
    keeper: Keeper

    def __init__(self, process: Process, on_restored: Callable[[Recovered], None]) -> None:
        self._process = process
        self._on_restored = on_restored
        self._folder = process.launch.folder.actor(process.seat.name, process.seat.rank)
        self._owner = Owner(process.launch.number, process.seat.size)

    def must_rehearse(self) -> bool:
        """For an actor of a resumed run: whether the driver has yet to enter `run.steps`."""
        owner = self._folder.owner
        return self._process.team.first(lambda: documents.read(Owner, owner) != self._owner)

    def start(self, performer: Performer, *, rehearsal: bool) -> str:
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
        resize = Resize(size_then, self.keeper.book) if size_then != process.seat.size else None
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

        process.team.first(own)
        parts.performer.anchors.let_go()
        self._on_restored(recovered)
        return warnings

    def _save_at_new_size(self, resize: Resize, position: int) -> list[str]:
        """So that no recovery has to go back past this point, where its journals begin."""
        parts, seat = self.keeper.parts, self._process.seat
        path = parts.history.checkpoint(position)
        warnings = resize.warnings(path, seat.size) if seat.rank == 0 else []
        self.keeper.append(Record("note", resized=True))
        if not self.keeper.saves.on_demand():
            raise RaykeepError(f"{seat.name} cannot save at its new size: {parts.saver.error}")
        return warnings

    def _take_up(self, parts: Parts, recovered: Recovered) -> None:
        book = recovered.book
        parts.saver.newest = recovered.position
        self.keeper = Keeper(parts, book)
        self._note_abandoned(parts, recovered)
        if recovered.intent is None:
            parts.shelf.drop_from(book.published)
        if not book.setups:
            if parts.is_rehearsal and recovered.intent is None:
                generators.restore(first_generators(self._folder.history, parts.launch.budget))
            parts.pulse.between_calls("in __init__")
            self.keeper.initialise()
        parts.pulse.between_calls(IDLE)

    def _note_abandoned(self, parts: Parts, recovered: Recovered) -> None:
        """The journal must tell of these itself, to a later launch."""
        abandoned = parts.peers.abandoned if parts.peers else {}
        for identity in abandoned.keys() - recovered.book.abandoned:
            note, intent = Record("note", abandons=identity), recovered.intent
            if intent is not None and intent.header and intent.header.identity == identity:
                recovered.intent, note.sent = None, list(abandoned[identity].sent)
            self.keeper.append(note)
            parts.outbox.counts |= recovered.book.sent
            if parts.seat.rank == 0:
                parts.shelf.drop_from(recovered.book.published, joint=True)
