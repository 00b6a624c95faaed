"""Opens an actor's journal, recovers from it, and builds the objects that then serve its calls.

That happens when a process starts, and again when a resumed run leaves its rehearsal: the calls
before `run.steps`, which go to a journal of their own.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from raykeep.actor.checking.fingerprinter import Fingerprinter
from raykeep.actor.process.control import RewindResult
from raykeep.actor.process.gone_callers import GoneCallers
from raykeep.actor.process.user_object import UserObject
from raykeep.actor.process.waits import ReplayWatch
from raykeep.actor.process.watchdog_client import WatchdogClient
from raykeep.actor.recovery.earlier_replays import EarlierReplays
from raykeep.actor.recovery.new_setup import rehearsed_setups
from raykeep.actor.recovery.recovered import Recovered
from raykeep.actor.recovery.recovery import Recovery, Target
from raykeep.actor.recovery.replayer import CallReplayer
from raykeep.actor.running.executor import CallExecutor
from raykeep.actor.running.step_end import StepEnd
from raykeep.actor.saving.checkpoint_format import initial_rng_states
from raykeep.actor.saving.checkpointer import Checkpointer
from raykeep.actor.saving.copier import Copier
from raykeep.actor.saving.mid_step import MidStep
from raykeep.actor.saving.save_scheduler import GroupSaveScheduler, SaveScheduler
from raykeep.calls.outbox import Outbox
from raykeep.change.values import NewSettings
from raykeep.context import Launch
from raykeep.distributed.coordinator import Coordinator
from raykeep.distributed.identity import ActorIdentity
from raykeep.errors import Diverged, RaykeepError
from raykeep.fast_tier.client import Space
from raykeep.replay.effects import PlainCalls
from raykeep.replay.payload_files import PayloadWriter
from raykeep.replay.records import Record
from raykeep.replay.resize import Resize
from raykeep.replay.writer import JournalWriter
from raykeep.state import rng, trees
from raykeep.store import documents
from raykeep.store.documents import UnreadableFile
from raykeep.store.folder import History, Owner, file_name
from raykeep.store.journal import Journal
from raykeep.store.lease import Lease
from raykeep.store.mark import Mark, read_mark
from raykeep.store.pulse import IDLE
from raykeep.store.snapshots import Fallback, read_fallback, whole
from raykeep.store.states import Check
from raykeep.util.log import ignoring
from raykeep.weights.store import VersionStore

_RETRIES_OF_A_REPLAY = 4  # that lacks memory or space


class Services(NamedTuple):
    """What is built on one open journal."""

    executor: CallExecutor
    step_end: StepEnd
    saves: SaveScheduler
    writer: JournalWriter
    checkpointer: Checkpointer


class _Rewound(NamedTuple):
    """A rewind that the driver has yet to commit."""

    mark: Mark
    target: Target
    recovered: Recovered


def must_rehearse(launch: Launch, identity: ActorIdentity, coordinator: Coordinator) -> bool:
    """Say, for an actor of a resumed run, whether the driver has yet to enter `run.steps`."""
    path, owner = launch.folder.actor(identity.name).owner, Owner(launch.number, identity.size)

    def is_unowned() -> bool:
        with ignoring(UnreadableFile):
            return documents.read(Owner, path) != owner
        return True

    return coordinator.on_rank_zero(is_unowned)


class ActorLifecycle:
    """It runs on the user's thread. `on_recovered` is called when new calls may be let in."""

    # From `start` on:
    services: Services
    _recovered: Recovered

    def __init__(
        self,
        launch: Launch,
        identity: ActorIdentity,
        user_object: UserObject,
        *,
        outbox: Outbox,
        coordinator: Coordinator,
        lease: Lease,
        watchdog: WatchdogClient,
        call_timeout: float | None,
        is_rehearsal: bool,
        gone_callers: GoneCallers,
        on_recovered: Callable[[Recovered], None],
    ) -> None:
        self._launch = launch
        self._identity = identity
        self._folder = launch.folder.actor(identity.name, identity.rank)
        self._user_object = user_object
        self._outbox = outbox
        self._coordinator = coordinator
        self._peers = watchdog.peers
        self._lease = lease
        self._pulse = watchdog.pulse
        self._several_nodes = watchdog.spans_nodes()
        self._exit_on_error = watchdog.exit_on_error
        self._exit_as_planned = watchdog.exit_as_planned
        self._may_retry = watchdog.deaths_in_a_row < _RETRIES_OF_A_REPLAY
        self._call_timeout = call_timeout
        self._space = None
        if launch.fast_tier is not None:
            checkpoints = self._folder.history.checkpoint(0).parent
            self._space = Space(
                launch.folder, launch.fast_tier, identity.label, checkpoints, watchdog.monitor
            )
        self._rewound: _Rewound | None = None
        self._has_left_rehearsal = False  # the user's object has; the journal does at the commit
        self.plain_calls = PlainCalls()
        self._is_rehearsal = is_rehearsal
        self._gone_callers = gone_callers
        self._on_recovered = on_recovered

    def start(self, *, is_new: bool) -> Recovered:
        """Build or recover the user's object. One that `is_new` has no past, whatever marks say."""
        mark = None
        with ignoring(UnreadableFile):  # the next step replaces it
            mark = None if self._is_rehearsal or is_new else read_mark(self._launch.folder)
        marked = mark.positions.get(self._identity.name, 0) if mark else 0
        try:
            journal = self._open_journal()
            journal.require(max([marked, *self._history.checkpoints()]))
        except UnreadableFile as error:
            raise Diverged(str(error)) from error
        target = Target(journal.position, marked, space=None if self._is_rehearsal else self._space)
        recovery = self._recovery(target, mark, self._exit_on_error, rehearsal=self._is_rehearsal)
        recovered = self._recovered = recovery.run()
        self._serve(journal, recovered)
        self._on_recovered(recovered)
        return recovered

    def rewind(self, mark: Mark, *, commit: bool) -> RewindResult:
        """Leave the rehearsal for the real journal, as it was at `mark`."""
        if not self._is_rehearsal:  # the process that committed it has died since
            return RewindResult([], self._recovered.check, self._recovered.verdict)
        if self._rewound is None or self._rewound.mark != mark:
            try:
                self._rewound = self._recover_at(mark)
            except Diverged as error:
                return RewindResult([], divergence=str(error))
            finally:
                self._pulse.between_calls(IDLE)
        _, target, recovered = self._rewound
        warnings = recovered.warnings()
        if commit:
            warnings += self._commit_rewind(target, recovered)
        return RewindResult(warnings, recovered.check, recovered.verdict, None, recovered.arguments)

    def _recover_at(self, mark: Mark) -> _Rewound:
        identity, folder = self._identity, self._launch.folder

        def give_up(error: Diverged) -> None:
            """Start a new process, as this one or a peer may be stuck. It finds the reason here."""
            request = Fallback(self._launch.number, mark.step, identity.name, str(error))
            self._lease.write(folder.fallback, documents.encode(request))
            self._exit_as_planned()

        def known_reason() -> str | None:
            found = read_fallback(folder)
            key = self._launch.number, mark.step, identity.name
            return (
                found.reason if found and (found.launch, found.before, found.actor) == key else None
            )

        if reason := self._coordinator.on_rank_zero(known_reason):
            raise Diverged(reason)
        self.services.saves.wait()
        self._user_object.is_rehearsing = False
        if self._has_left_rehearsal:
            self._user_object.reset()
        position, size_then = mark.positions[identity.name], mark.ranks.get(identity.name, 0)
        calls = self.services.writer.state.setup_calls
        resize = Resize(size_then, calls) if size_then != identity.size else None
        is_oldest = self._coordinator.on_rank_zero(lambda: not self._has_a_recent_one_before(mark))
        setups = rehearsed_setups(self.services.writer)
        new = NewSettings(self._launch.settings, self._launch.changes, mark.changes)
        # Only a replay can publish a lost version again.
        has_versions = all(map(self._version_store(rehearsal=False).has, mark.versions))
        space = self._space if has_versions else None
        target = Target(position, position, setups, resize, is_oldest, new, space)
        self._rewound, recovery = None, self._recovery(target, mark, give_up, rehearsal=False)
        try:
            return _Rewound(mark, target, recovery.run())
        except Diverged as error:
            if identity.size and recovery.has_begun:
                give_up(error)
            raise
        finally:
            self._has_left_rehearsal |= recovery.has_begun

    def _has_a_recent_one_before(self, mark: Mark) -> bool:
        """Say whether there is a snapshot to go back to. A kept one may be days old."""
        recent = islice(whole(self._launch.folder), self._launch.keep)
        return any(each.step < mark.step for each in recent)

    def _commit_rewind(self, target: Target, recovered: Recovered) -> list[str]:
        self.services.writer.journal.close()
        self._is_rehearsal, self._rewound, history = False, None, self._folder.history
        journal = self._open_journal(rewind_to=target.position)
        for position in history.checkpoints() if self._identity.rank == 0 else ():
            if position > target.position:
                self._lease.remove(history.checkpoint(position))
        recovered.state.answer_cache.drop_callers_of_earlier_launches()
        self._serve(journal, recovered)
        taken = self._user_object.fingerprint()
        note = Record("note", code=self._user_object.code, setups=recovered.setups)
        note.fingerprint = trees.changes(taken.fingerprint, recovered.state.fingerprint)
        note.changed = self._coordinator.agree(lambda: recovered.is_altered, any)
        note.after = recovered.drawn
        is_changed = bool(note.setups) or note.code != recovered.state.code
        is_news = is_changed or note.changed or bool(note.fingerprint)
        if self._coordinator.agree(lambda: is_news, any) or target.resize is not None:
            entries = self._user_object.digest(taken, {}).entries
            note.digest = trees.changes(entries, recovered.state.digest)
            if target.resize is None:
                self.services.writer.append(note)
        if note.changed and target.resize is None:
            self._save_or_raise("with its new settings")
        elif recovered.is_a_copy and self._coordinator.agree(lambda: is_changed, any):
            self.services.saves.save_now()  # as no replay may reach this state any more
        warnings = self._save_at_new_size(target.resize, note) if target.resize else []
        self._coordinator.on_rank_zero(self._end_rehearsal)
        self._user_object.live_objects.release()
        self._on_recovered(recovered)
        return warnings

    @property
    def _history(self) -> History:
        return self._folder.rehearsal if self._is_rehearsal else self._folder.history

    def _serve(self, journal: Journal, recovered: Recovered) -> None:
        """Build the services over a recovered object, or over a new one."""
        version_store = self._version_store(rehearsal=self._is_rehearsal)
        self.services = self._build_services(journal, version_store, recovered)
        self._journal_abandoned_calls(version_store, recovered)
        self._outbox.resume_from(recovered.state.sent)
        if recovered.intent is None:
            version_store.drop_from(recovered.state.version_pins.published)
        if recovered.unknown_from is not None and self._identity.rank == 0:
            version_store.drop_from(recovered.unknown_from, joint=True)  # its call is made again
        if not recovered.state.setup_calls.setups:
            if self._is_rehearsal and recovered.intent is None:
                rng.restore(initial_rng_states(self._folder.history, self._launch.budget))
            self._pulse.between_calls("in __init__")
            self.services.executor.run_init()
        self._pulse.between_calls(IDLE)

    def _open_journal(self, rewind_to: int | None = None) -> Journal:
        return Journal(
            self._history.journal,
            self._lease,
            rewind_to=rewind_to,
            may_be_new=True,  # a recovery has read the records that it needs
            several_nodes=self._several_nodes,
        )

    def _version_store(self, *, rehearsal: bool) -> VersionStore:
        launch, identity = self._launch, self._identity
        return VersionStore(launch, identity, self._lease, self._coordinator, rehearsal=rehearsal)

    def _recovery(
        self,
        target: Target,
        mark: Mark | None,
        on_blocked: Callable[[Diverged], object],
        *,
        rehearsal: bool,
    ) -> Recovery:
        replayer = CallReplayer(
            self._user_object,
            self._version_store(rehearsal=rehearsal),
            set(mark.versions if mark else ()),
            outbox=self._outbox,
            plain_calls=self.plain_calls,
            peers=self._peers,
            may_retry=self._may_retry,
        )
        watch = ReplayWatch(
            self._launch,
            self._identity.label,
            self._call_timeout,
            is_rank=self._identity.size > 0,
            is_excused=lambda: bool(self._outbox.awaited()),
            on_blocked=on_blocked,
        )
        name = f"{file_name(self._identity.label)}.replays"
        found = self._launch.folder.watch(self._launch.number) / name
        return Recovery(
            self._user_object,
            replayer,
            self._folder.rehearsal if rehearsal else self._folder.history,
            target,
            coordinator=self._coordinator,
            peers=self._peers,
            lease=self._lease,
            pulse=self._pulse,
            watch=watch,
            label=self._identity.label,
            earlier=EarlierReplays(found, self._lease, self._coordinator, self._exit_as_planned),
            launch=self._launch,
        )

    def _build_services(
        self, journal: Journal, version_store: VersionStore, recovered: Recovered
    ) -> Services:
        user_object, outbox, coordinator = self._user_object, self._outbox, self._coordinator
        payloads = PayloadWriter(journal, self._launch.folder.payload_pool, self._lease)
        writer = JournalWriter(journal, payloads, recovered.state, recovered.cost, outbox)
        checkpointer = Checkpointer(
            self._launch,
            self._identity.name,
            self._history,
            newest=recovered.newest,
            cost=recovered.cost,
            version_store=version_store,
            coordinator=coordinator,
            lease=self._lease,
            pulse=self._pulse,
        )
        is_as_recorded = recovered.check == Check.IDENTICAL
        fingerprinter = Fingerprinter(user_object, recovered.state, is_behind=not is_as_recorded)
        copier = Copier(
            user_object,
            writer,
            None if self._is_rehearsal else self._space,
            recovered.copies,
            fingerprinter=fingerprinter,
            outbox=outbox,
            coordinator=coordinator,
            peers=self._peers,
            pulse=self._pulse,
            least_seconds=self._launch.timeouts.dear,
            mid_step=MidStep(user_object) if recovered.trusts_mid_step else None,
        )
        if recovered.check == Check.ROUNDING:
            copier.owe()
        saves = (GroupSaveScheduler if self._identity.size else SaveScheduler)(
            user_object,
            writer,
            checkpointer,
            copier=copier,
            fingerprinter=fingerprinter,
            outbox=outbox,
            coordinator=coordinator,
            pulse=self._pulse,
            budget=self._launch.budget,
            is_rehearsal=self._is_rehearsal,
            gone_callers=self._gone_callers,
        )
        executor = CallExecutor(
            user_object,
            writer,
            saves,
            fingerprinter=fingerprinter,
            copier=copier,
            outbox=outbox,
            plain_calls=self.plain_calls,
            version_store=version_store,
            peers=self._peers,
            pulse=self._pulse,
            several_nodes=self._several_nodes,
            earlier_effects=recovered.effects,
            unmade=recovered.unmade,
        )
        self._gone_callers.forgetters["executor"] = executor.forget
        for caller in recovered.state.answer_cache.floors:
            self._gone_callers.add(caller)
        step_end = StepEnd(
            user_object,
            writer,
            saves,
            fingerprinter=fingerprinter,
            copier=copier,
            outbox=outbox,
            plain_calls=self.plain_calls,
            coordinator=coordinator,
            peers=self._peers,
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

    def _save_at_new_size(self, resize: Resize, note: Record) -> list[str]:
        """Save, so that no recovery has to go back past where the new ranks' journals begin."""
        identity, path = self._identity, self._history.checkpoint(self.services.writer.position)
        warnings = resize.warnings(path, identity.size) if identity.rank == 0 else []
        self.services.writer.append(replace(note, resized=True))
        self._save_or_raise("at its new size")
        return warnings

    def _save_or_raise(self, how: str) -> None:
        """Save a state that no replay can reach. A death before that makes the resume again."""
        if not self.services.saves.save_now():
            error = self.services.checkpointer.error
            raise RaykeepError(f"{self._identity.name} cannot save {how}: {error}")

    def _end_rehearsal(self) -> None:
        owner = Owner(self._launch.number, self._identity.size)
        self._lease.write(self._folder.owner, documents.encode(owner) + b"\n")
        self._lease.remove(self._folder.rehearsal.path)
