"""Everything that one incarnation of an actor works with, opened on one history."""

from dataclasses import dataclass

from raykeep.actor.launch import Launch
from raykeep.actor.outbox import Outbox
from raykeep.actor.performer import Performer
from raykeep.actor.saver import Saver, discard, discard_leftovers
from raykeep.actor.versions import Shelf
from raykeep.store.folder import History
from raykeep.store.journal import Journal
from raykeep.store.processes import PulseWriter


@dataclass(frozen=True)
class Parts:
    launch: Launch
    history: History
    is_rehearsal: bool
    journal: Journal
    shelf: Shelf
    saver: Saver
    outbox: Outbox
    performer: Performer
    pulse: PulseWriter


def open_parts(
    launch: Launch,
    name: str,
    performer: Performer,
    pulse: PulseWriter,
    *,
    rehearsal: bool,
    rewind_to: int | None = None,
) -> Parts:
    folder = launch.folder.actor(name)
    history = folder.rehearsal if rehearsal else folder.history
    journal = Journal(history.journal, rewind_to=rewind_to)
    discard_leftovers(history)
    for position in history.checkpoints():
        if position > journal.position:
            discard(history, position)
    shelf = Shelf(launch, name, rehearsal=rehearsal)
    saver = Saver(launch, history, shelf)
    return Parts(launch, history, rehearsal, journal, shelf, saver, Outbox(name), performer, pulse)
