"""Everything that one incarnation of an actor works with, opened on one history."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from raykeep.actor.calls import Header
from raykeep.actor.launch import Launch
from raykeep.actor.outbox import Outbox
from raykeep.actor.peers import Peers
from raykeep.actor.performer import Performer
from raykeep.actor.saver import Saver
from raykeep.actor.seat import Seat
from raykeep.actor.shelf import Shelf
from raykeep.actor.team import Team
from raykeep.store.folder import History
from raykeep.store.journal import Journal
from raykeep.store.lease import Lease
from raykeep.store.processes import PulseWriter


@dataclass(frozen=True)
class Process:
    """What lasts as long as the incarnation."""

    launch: Launch
    seat: Seat
    lease: Lease
    pulse: PulseWriter
    team: Team
    peers: Peers | None  # None for a lone actor
    several_nodes: bool

    def during(self, header: Header, *, replayed: bool) -> AbstractContextManager[None]:
        return self.peers.during(header, replayed=replayed) if self.peers else nullcontext()


@dataclass(frozen=True)
class Parts(Process):
    history: History
    is_rehearsal: bool
    journal: Journal
    shelf: Shelf
    saver: Saver
    outbox: Outbox
    performer: Performer


def open_parts(
    process: Process,
    performer: Performer,
    *,
    rehearsal: bool,
    rewind_to: int | None = None,
    resized: bool = False,
) -> Parts:
    launch, seat, lease, team = process.launch, process.seat, process.lease, process.team
    folder = launch.folder.actor(seat.name, seat.rank)
    history = folder.rehearsal if rehearsal else folder.history
    journal = Journal(
        history.journal,
        lease,
        rewind_to=rewind_to,
        may_be_new=resized and seat.rank > 0,
        several_nodes=process.several_nodes,
    )
    for position in history.checkpoints() if seat.rank == 0 else ():
        if position > journal.position:
            lease.remove(history.checkpoint(position))
    shelf = Shelf(launch, seat, lease, team, rehearsal=rehearsal)
    outbox = Outbox(seat.actor)
    if process.peers is not None:
        process.peers.sent = lambda: outbox.counts
    return Parts(
        **vars(process),
        history=history,
        is_rehearsal=rehearsal,
        journal=journal,
        shelf=shelf,
        saver=Saver(launch, seat.name, history, shelf, lease, team.for_thread("save")),
        outbox=outbox,
        performer=performer,
    )
