"""Defines each reason to recover an actor, with what a pass does for it."""

from functools import partial
from itertools import islice

from raykeep.actor.process.actor_context import ActorContext
from raykeep.actor.recovery.new_setup import NewSetup, rehearsed_setups
from raykeep.actor.recovery.recovered import Recovered
from raykeep.actor.recovery.recovery import Goal, Recovery, Start
from raykeep.actor.recovery.recovery_pass import Base, RecoveryPass
from raykeep.actor.saving.checkpoint_format import read_replay_state
from raykeep.change.values import NewSettings
from raykeep.checkpoint.reader import Checkpoint
from raykeep.errors import Diverged
from raykeep.history.request import Request, known_reason, write_request
from raykeep.replay.records import Record
from raykeep.replay.resize import Resize
from raykeep.replay.state import ReplayState
from raykeep.replay.writer import JournalWriter
from raykeep.state import rng
from raykeep.state.user_code import is_edited
from raykeep.store.folder import History
from raykeep.store.journal import Journal
from raykeep.store.mark import Mark
from raykeep.store.snapshots import whole


class AfterDeath(Recovery):
    """Takes a new process to the end of its journal, which for an actor's first one is empty."""

    is_new_launch = False

    def __init__(
        self, context: ActorContext, history: History, journal: Journal, mark: Mark | None
    ) -> None:
        marked = mark.positions.get(context.identity.name, 0) if mark else 0
        journal.require(max([marked, *history.checkpoints()]))
        versions, space = set(mark.versions if mark else ()), context.space(history)
        super().__init__(context, Goal(history, journal.position, marked, versions, space))

    def _go_through(self, one: RecoveryPass) -> None:
        one.build(restoring=one.source.base is not None)
        one.load_and_replay(is_resume=False)

    def _give_up(self, error: Diverged) -> None:
        self._context.watchdog.exit_on_error(error)


class AtResume(Recovery):
    """Takes an actor of a new launch to `mark`, and gives it that launch's setup and settings.

    `rehearsal` has the setup calls that the script has made.
    """

    is_new_launch = True

    def __init__(self, context: ActorContext, mark: Mark, rehearsal: JournalWriter) -> None:
        history, position = context.folder.history, mark.positions[context.identity.name]
        # Only a replay can publish a lost version again.
        has_versions = all(map(context.version_store(history).has, mark.versions))
        space = context.space(history) if has_versions else None
        super().__init__(context, Goal(history, position, position, set(mark.versions), space))
        self.mark = mark
        self._who_and_when = context.launch.number, context.identity.name, mark.step
        self._rehearsed = rehearsed_setups(rehearsal)
        self._is_oldest = context.coordinator.on_rank_zero(self._has_no_snapshot_before)

    def _has_no_snapshot_before(self) -> bool:
        """Say whether there is no recent one to go back to. A kept one may be days old."""
        launch = self._context.launch
        return all(
            each.step >= self.mark.step for each in islice(whole(launch.folder), launch.keep)
        )

    def run(self) -> Recovered:
        why_it_gave_up = partial(known_reason, self._context.launch.folder, *self._who_and_when)
        if reason := self._context.coordinator.on_rank_zero(why_it_gave_up):
            raise Diverged(reason)
        try:
            return super().run()
        except Diverged as error:
            if self._context.identity.size and self.has_begun:
                self._give_up(error)
            raise

    def _go_through(self, one: RecoveryPass) -> None:
        ahead = one.source.ahead
        new = self._new_setup(one, ahead.setups, is_resized=False)
        ahead.substitute(new.substitutes)
        one.result.setups = new.substitutes
        self._recover_and_merge(one, new)
        one.result.arguments = new.arguments

    def _new_setup(
        self, one: RecoveryPass, stored: dict[float, Record], *, is_resized: bool
    ) -> NewSetup:
        launch, user_object = self._context.launch, self._context.user_object
        last_code = one.source.ahead.code or user_object.code
        return NewSetup(
            user_object,
            stored,
            self._rehearsed,
            NewSettings(launch.settings, launch.changes, self.mark.changes),
            is_new_code=is_edited(last_code, user_object.code, is_new_launch=True),
            is_resized=is_resized,
        )

    def _recover_and_merge(self, one: RecoveryPass, new: NewSetup) -> None:
        result, is_snapshot = one.result, one.source.position == self.goal.position
        one.build(restoring=False, is_last_resort=is_snapshot and self._is_oldest)
        new.set_aside()
        one.load_and_replay(is_resume=True, is_snapshot=is_snapshot)
        notes, result.is_altered = new.apply(self._context.coordinator)
        result.notes += notes
        result.drawn = rng.changes(rng.capture(), result.state.generators)

    def _give_up(self, error: Diverged) -> None:
        """Start a new process, as this one or a peer may be stuck. That one finds the reason."""
        context = self._context
        request = Request.after_failure(*self._who_and_when, str(error))
        write_request(context.launch.folder, request, context.lease)
        context.watchdog.exit_as_planned()


class AtOldSize(AtResume):
    """Brings a group back only to save it. It takes nothing new, as `AtNewSize` will do that."""

    def _go_through(self, one: RecoveryPass) -> None:
        one.build(restoring=one.source.base is not None)
        one.load_and_replay(is_resume=True)


class AtNewSize(AtResume):
    """Resumes a group at another number of ranks, at which no journal can be replayed."""

    _old_setups: dict[float, Record]  # once the checkpoint is open

    def __init__(self, context: ActorContext, mark: Mark, rehearsal: JournalWriter) -> None:
        super().__init__(context, mark, rehearsal)
        self.resize = Resize(mark.ranks.get(context.identity.name, 0), rehearsal.state.setup_calls)

    def _starts(self) -> tuple[list[Start], int]:
        history, position, *_ = self.goal
        if not self._context.coordinator.on_rank_zero(lambda: position in history.checkpoints()):
            old = max(self.resize.old_size, 1)
            raise Diverged(
                f"it has no checkpoint of step {self.mark.step}, and its journal can be replayed "
                f"only at {old} rank{'s' * (old > 1)}"
            )
        return [Start(position)], 0

    def _open(self, position: int, *, is_a_copy: bool) -> tuple[ReplayState, Base]:
        path, rank = self.goal.history.checkpoint(position), self.goal.history.rank
        opened = Checkpoint(path, self.resize.source(rank), whole=True)
        budget, is_rank = self._context.launch.budget, self._context.identity.size > 0
        state, skeleton = read_replay_state(opened, budget, is_rank=is_rank)
        self._old_setups = dict(state.setup_calls.setups)
        base = Base(opened, skeleton, is_of_another_size=True)
        return self.resize.adapt(state, rank, position), base

    def _go_through(self, one: RecoveryPass) -> None:
        self._recover_and_merge(one, self._new_setup(one, self._old_setups, is_resized=True))


def resume_for(context: ActorContext, mark: Mark, rehearsal: JournalWriter) -> AtResume:
    if context.identity.is_temporary:
        return AtOldSize(context, mark, rehearsal)
    has_its_size = mark.ranks.get(context.identity.name, 0) == context.identity.size
    return (AtResume if has_its_size else AtNewSize)(context, mark, rehearsal)
