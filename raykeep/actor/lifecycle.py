"""Opens an actor's journal, recovers from it, and builds the objects that then serve its calls.

That happens when a process starts, and again when a resumed run leaves its rehearsal: the calls
before `run.steps`, which go to a journal of their own.
"""

from collections.abc import Callable
from typing import NamedTuple

from raykeep.actor.checkpoint_format import initial_rng_states
from raykeep.actor.checkpointer import Checkpointer
from raykeep.actor.executor import CallExecutor
from raykeep.actor.recovery import Recovered, Recovery
from raykeep.actor.replayer import CallReplayer
from raykeep.actor.save_scheduler import GroupSaveScheduler, SaveScheduler
from raykeep.actor.step_end import StepEnd
from raykeep.actor.user_object import UserObject
from raykeep.calls.outbox import Outbox
from raykeep.context import Launch
from raykeep.distributed.coordinator import Coordinator
from raykeep.distributed.identity import ActorIdentity
from raykeep.distributed.peers import Peers
from raykeep.errors import RaykeepError
from raykeep.replay.records import Record
from raykeep.replay.resize import Resize
from raykeep.replay.writer import JournalWriter
from raykeep.state import rng
from raykeep.store import documents
from raykeep.store.folder import History, Owner
from raykeep.store.journal import Journal
from raykeep.store.lease import Lease
from raykeep.store.mark import read_mark
from raykeep.store.pulse import IDLE, PulseWriter
from raykeep.weights.store import VersionStore


class Services(NamedTuple):
    """What is built on one open journal."""

    executor: CallExecutor
    step_end: StepEnd
    saves: SaveScheduler
    writer: JournalWriter
    checkpointer: Checkpointer


def must_rehearse(launch: Launch, identity: ActorIdentity, coordinator: Coordinator) -> bool:
    """Say, for an actor of a resumed run, whether the driver has yet to enter `run.steps`."""
    path, owner = launch.folder.actor(identity.name).owner, Owner(launch.number, identity.size)
    return coordinator.on_rank_zero(lambda: documents.read(Owner, path) != owner)


class ActorLifecycle:
    """It runs on the user's thread. `on_recovered` is called when new calls may be let in."""

    services: Services  # from `start` on

    def __init__(
        self,
        launch: Launch,
        identity: ActorIdentity,
        user_object: UserObject,
        *,
        outbox: Outbox,
        coordinator: Coordinator,
        peers: Peers,
        lease: Lease,
        pulse: PulseWriter,
        several_nodes: bool,
        is_rehearsal: bool,
        on_recovered: Callable[[Recovered], None],
    ) -> None:
        self._launch = launch
        self._identity = identity
        self._folder = launch.folder.actor(identity.name, identity.rank)
        self._user_object = user_object
        self._outbox = outbox
        self._coordinator = coordinator
        self._peers = peers
        self._lease = lease
        self._pulse = pulse
        self._several_nodes = several_nodes
        self._is_rehearsal = is_rehearsal
        self._on_recovered = on_recovered

    def start(self) -> str:
        """Build or recover the user's object, and return a summary of what was done."""
        recovered = self._open(rewind_to=None, resize=None)
        self._on_recovered(recovered)
        return recovered.summary()

    def rewind(self, position: int, size_then: int) -> list[str]:
        """Leave the rehearsal for the real journal, as it was at the mark. Returns warnings."""
        if not self._is_rehearsal:
            return []
        self.services.saves.wait()
        self.services.writer.journal.close()
        resize = None
        if size_then != self._identity.size:
            resize = Resize(size_then, self.services.writer.state.setup_calls)
        self._is_rehearsal = False
        recovered = self._open(rewind_to=position, resize=resize)
        warnings = recovered.warnings()
        if resize is not None:
            warnings += self._save_at_new_size(resize, position)
        self._coordinator.on_rank_zero(self._end_rehearsal)
        self._user_object.live_objects.release()
        self._on_recovered(recovered)
        return warnings

    @property
    def _history(self) -> History:
        return self._folder.rehearsal if self._is_rehearsal else self._folder.history

    def _open(self, rewind_to: int | None, resize: Resize | None) -> Recovered:
        journal = self._open_journal(rewind_to, may_be_new=bool(resize and self._identity.rank))
        version_store = VersionStore(
            self._launch,
            self._identity,
            self._lease,
            self._coordinator,
            rehearsal=self._is_rehearsal,
        )
        recovered = self._recover(journal, version_store, resize)
        if rewind_to is not None:
            recovered.state.answer_cache.drop_callers_of_earlier_launches()
        self.services = self._build_services(journal, version_store, recovered)
        self._journal_abandoned_calls(version_store, recovered)
        self._outbox.resume_from(recovered.state.sent)
        if recovered.intent is None:
            version_store.drop_from(recovered.state.version_pins.published)
        if not recovered.state.setup_calls.setups:
            if self._is_rehearsal and recovered.intent is None:
                rng.restore(initial_rng_states(self._folder.history, self._launch.budget))
            self._pulse.between_calls("in __init__")
            self.services.executor.run_init()
        self._pulse.between_calls(IDLE)
        return recovered

    def _open_journal(self, rewind_to: int | None, *, may_be_new: bool) -> Journal:
        """Open the journal, and remove the checkpoints that lie beyond its end."""
        history = self._history
        journal = Journal(
            history.journal,
            self._lease,
            rewind_to=rewind_to,
            may_be_new=may_be_new,
            several_nodes=self._several_nodes,
        )
        if self._identity.rank == 0:
            for position in history.checkpoints():
                if position > journal.position:
                    self._lease.remove(history.checkpoint(position))
        return journal

    def _recover(
        self, journal: Journal, version_store: VersionStore, resize: Resize | None
    ) -> Recovered:
        self._outbox.clear()
        mark = read_mark(self._launch.folder)
        needed = set(mark.versions if mark else ())
        replayer = CallReplayer(self._user_object, self._outbox, version_store, self._peers, needed)
        recovery = Recovery(
            self._user_object,
            replayer,
            self._history,
            journal,
            coordinator=self._coordinator,
            peers=self._peers,
            lease=self._lease,
            pulse=self._pulse,
            budget=self._launch.budget,
            resize=resize,
        )
        if mark is None or self._is_rehearsal:
            return recovery.run(0)
        return recovery.run(mark.positions.get(self._identity.name, 0))

    def _build_services(
        self, journal: Journal, version_store: VersionStore, recovered: Recovered
    ) -> Services:
        user_object, outbox, coordinator = self._user_object, self._outbox, self._coordinator
        writer = JournalWriter(journal, recovered.state, recovered.cost, outbox)
        checkpointer = Checkpointer(
            self._launch,
            self._identity.name,
            self._history,
            newest=recovered.position,
            cost=recovered.cost,
            version_store=version_store,
            coordinator=coordinator,
            lease=self._lease,
            pulse=self._pulse,
        )
        saves = (GroupSaveScheduler if self._identity.size else SaveScheduler)(
            user_object,
            writer,
            checkpointer,
            outbox=outbox,
            coordinator=coordinator,
            pulse=self._pulse,
            is_rehearsal=self._is_rehearsal,
        )
        executor = CallExecutor(
            user_object,
            writer,
            saves,
            outbox=outbox,
            version_store=version_store,
            peers=self._peers,
            pulse=self._pulse,
            several_nodes=self._several_nodes,
        )
        step_end = StepEnd(
            user_object, writer, saves, outbox=outbox, coordinator=coordinator, peers=self._peers
        )
        return Services(executor, step_end, saves, writer, checkpointer)

    def _journal_abandoned_calls(self, version_store: VersionStore, recovered: Recovered) -> None:
        """Record the calls that were undone on every rank, so that a later launch knows of them."""
        abandoned, state = self._peers.abandoned, recovered.state
        for call_id in abandoned.keys() - state.abandoned:
            note = Record("note", abandons=call_id)
            if recovered.intent is not None and recovered.intent.call_id == call_id:
                recovered.intent, note.sent = None, list(abandoned[call_id].sent)
            self.services.writer.append(note)
            if self._identity.rank == 0:
                version_store.drop_from(state.version_pins.published, joint=True)

    def _save_at_new_size(self, resize: Resize, position: int) -> list[str]:
        """Save, so that no recovery has to go back past where the new ranks' journals begin."""
        identity, path = self._identity, self._history.checkpoint(position)
        warnings = resize.warnings(path, identity.size) if identity.rank == 0 else []
        self.services.writer.append(Record("note", resized=True))
        if not self.services.saves.save_now():
            error = self.services.checkpointer.error
            raise RaykeepError(f"{identity.name} cannot save at its new size: {error}")
        return warnings

    def _end_rehearsal(self) -> None:
        owner = Owner(self._launch.number, self._identity.size)
        self._lease.write(self._folder.owner, documents.encode(owner) + b"\n")
        self._lease.remove(self._folder.rehearsal.path)
