"""Everything that one incarnation of an actor works with, opened on one history."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from raykeep.actor.checkpointer import Checkpointer
from raykeep.actor.user_object import UserObject
from raykeep.calls.messages import Header
from raykeep.calls.outbox import Outbox
from raykeep.context import Launch
from raykeep.distributed.coordinator import Coordinator
from raykeep.distributed.identity import ActorIdentity
from raykeep.distributed.peers import Peers
from raykeep.store.actor_records import PulseWriter
from raykeep.store.folder import History
from raykeep.store.journal import Journal
from raykeep.store.lease import Lease
from raykeep.weights.store import VersionStore


@dataclass(frozen=True)
class Process:
    """What lasts as long as the incarnation."""

    launch: Launch
    identity: ActorIdentity
    lease: Lease
    pulse: PulseWriter
    coordinator: Coordinator
    peers: Peers | None  # None for a lone actor
    several_nodes: bool

    def during(self, header: Header, *, replayed: bool) -> AbstractContextManager[None]:
        return self.peers.during(header, replayed=replayed) if self.peers else nullcontext()


@dataclass(frozen=True)
class Parts(Process):
    history: History
    is_rehearsal: bool
    journal: Journal
    shelf: VersionStore
    saver: Checkpointer
    outbox: Outbox
    performer: UserObject


def open_parts(
    process: Process,
    performer: UserObject,
    *,
    rehearsal: bool,
    rewind_to: int | None = None,
    resized: bool = False,
) -> Parts:
    launch, identity, lease, coordinator = (
        process.launch,
        process.identity,
        process.lease,
        process.coordinator,
    )
    folder = launch.folder.actor(identity.name, identity.rank)
    history = folder.rehearsal if rehearsal else folder.history
    journal = Journal(
        history.journal,
        lease,
        rewind_to=rewind_to,
        may_be_new=resized and identity.rank > 0,
        several_nodes=process.several_nodes,
    )
    for position in history.checkpoints() if identity.rank == 0 else ():
        if position > journal.position:
            lease.remove(history.checkpoint(position))
    shelf = VersionStore(launch, identity, lease, coordinator, rehearsal=rehearsal)
    outbox = Outbox(identity.actor)
    if process.peers is not None:
        process.peers.sent = lambda: outbox.counts
    return Parts(
        **vars(process),
        history=history,
        is_rehearsal=rehearsal,
        journal=journal,
        shelf=shelf,
        saver=Checkpointer(
            launch, identity.name, history, shelf, lease, coordinator.for_thread("save")
        ),
        outbox=outbox,
        performer=performer,
    )
