"""Recovers an actor from the newest copy or checkpoint that is sound, and the journal after it."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import nullcontext
from typing import NamedTuple

from raykeep.actor.process.actor_context import ActorContext
from raykeep.actor.recovery.earlier_replays import EarlierReplays
from raykeep.actor.recovery.journal_replay import SucceededInReplay
from raykeep.actor.recovery.recovered import Recovered
from raykeep.actor.recovery.recovery_pass import Base, RecoveryPass, Source
from raykeep.actor.recovery.replay_watch import ReplayWatch
from raykeep.actor.recovery.replayer import CallReplayer
from raykeep.actor.recovery.sound_copies import SoundCopies
from raykeep.actor.saving.checkpoint_format import read_replay_state
from raykeep.checkpoint.errors import Damaged, Unreadable
from raykeep.checkpoint.reader import Checkpoint
from raykeep.errors import Diverged
from raykeep.fast_tier.client import Space
from raykeep.replay.lookahead import Lookahead
from raykeep.replay.state import ReplayState
from raykeep.state.user_code import is_edited
from raykeep.store.documents import UnreadableFile
from raykeep.store.folder import History
from raykeep.store.journal import segments

logger = logging.getLogger(__name__)


class Goal(NamedTuple):
    """Where a recovery must get to."""

    history: History
    position: int
    marked: int  # where the journal was at the last finished step
    versions: Collection[str]  # that the mark needs, and so a replay must publish again if lost
    space: Space | None  # whose copies it may load


class Start(NamedTuple):
    """Where a pass may begin."""

    position: int | None  # None for the journal's beginning, with nothing to load
    is_a_copy: bool = False  # in the fast tier


class Recovery(ABC):
    """Tries each start, the newest first. Its subclasses in `reasons` say what a pass does.

    A group's ranks recover together, from the same start. It changes no journal.
    """

    is_new_launch: bool  # than that of the journal's last records

    def __init__(self, context: ActorContext, goal: Goal) -> None:
        self._context = context
        self.goal = goal
        watch = ReplayWatch(context, self._give_up)
        versions = context.version_store(goal.history)
        self._replayer = CallReplayer(context, versions, goal.versions, watch)
        self._earlier = EarlierReplays(context)
        self._failing: set[str] = set()  # methods whose failed calls are not replayed
        self.has_begun = False  # to change the user's object

    @abstractmethod
    def _go_through(self, one: RecoveryPass) -> None:
        """Take one pass through its stages."""

    @abstractmethod
    def _give_up(self, error: Diverged) -> None:
        """End the process, from any thread, as a replayed call does not return."""

    def run(self) -> Recovered:
        context, (history, position, *_, space) = self._context, self.goal
        own = history.path.parent if context.is_rehearsal(history) else history.path
        with (
            context.user_object.files.recovering(own, history.rank, context.lease),
            (space and space.open()) or nullcontext() as held,
        ):
            mid_step = self._earlier.trust_mid_step()
            self._copies = SoundCopies(held, history, position, mid_step=mid_step)
            return self._from_the_newest()

    def _starts(self) -> tuple[list[Start], int]:
        """Return the starts that every rank has, the newest first, and rank 0's `marked`."""
        goal = self.goal

        def choose(ranks: list[tuple[bool, list[int]]]) -> tuple[list[Start], int]:
            found = [Start(at) for at in goal.history.checkpoints() if at <= goal.position]
            copied = set.intersection(*(set(positions) for _, positions in ranks))
            starts = sorted([*found, *(Start(at, True) for at in copied)], reverse=True)
            return starts + [Start(None)] * all(is_whole for is_whole, _ in ranks), goal.marked

        own = segments(goal.history.journal)[:1] == [0], self._copies.positions()
        starts, marked = self._context.coordinator.agree(lambda: own, choose)
        return [Start(*each) for each in starts], marked

    def _from_the_newest(self) -> Recovered:
        starts, marked = self._starts()
        damaged: dict[int, Damaged] = {}
        reasons, notes = [], []
        for start in starts:
            try:
                recovered = self._from(start, marked if self._context.identity.size else math.inf)
            except Damaged as error:
                logger.info("cannot recover from checkpoint %s: %s", start.position, error)
                if start.is_a_copy:
                    self._copies.are_damaged = True
                    notes = [f"passed over the fast tier: {error}"]
                else:
                    damaged[start.position or 0] = error
                continue
            except Diverged as error:
                if not damaged:
                    raise
                reasons.append(str(error))
                break
            # Set aside only now that there is a way without them.
            for bad, reason in damaged.items():
                if not isinstance(reason, Unreadable):
                    self._set_aside(bad)
                recovered.notes.append(f"passed over a checkpoint: {reason}")
            recovered.notes += notes
            sound = (at for at, is_a_copy in starts if not is_a_copy and at not in damaged)
            self._copies.hand_over(recovered, next(sound, None) or 0)
            return recovered
        text = "; ".join([*map(str, damaged.values()), *reasons])
        if any(isinstance(each, Unreadable) for each in damaged.values()):
            raise OSError(text)  # no damage, so another start may do better
        text = text or f"there is none in {self.goal.history.path}"
        raise Diverged(f"no checkpoint can be loaded: {text}")

    def _set_aside(self, position: int) -> None:
        history, lease = self.goal.history, self._context.lease
        path = history.checkpoint(position)
        if history.rank == 0 and (taken := lease.take_in(path)):
            lease.put(taken, path.with_name(taken.name.replace(".", ".damaged-")))

    def _from(self, start: Start, cut: float) -> Recovered:
        context, goal = self._context, self.goal
        while True:
            where = goal.history.journal, start.position, goal.position
            logger.info("recovering %s from checkpoint %s, up to record %d", *where)
            source = context.coordinator.on_each_rank(lambda: self._read(start, cut))
            one = RecoveryPass(context, source, self._replayer, self._failing)
            try:
                self._go_through(one)
                return one.result
            except SucceededInReplay as call:
                logger.info("starting over, without the calls of %s that had raised", call.method)
                self._failing.add(call.method)
                context.user_object.reset()
            except Diverged as error:
                if one.is_from_mid_step:  # so its later calls may have needed what it left out
                    label = context.identity.label
                    logger.info("%s starts again from the end of a step: %s", label, error)
                    self._earlier.restart_from_a_step_end()
                raise
            finally:
                self.has_begun |= one.has_begun

    def _read(self, start: Start, cut: float) -> Source:
        """Open the checkpoint at `start`, if any, and read ahead in the journal after it."""
        context, position = self._context, start.position or 0
        state, base = ReplayState(context.identity.size > 0), None
        if start.position is not None:
            state, base = self._open(start.position, is_a_copy=start.is_a_copy)
        journal, span = self.goal.history.journal, range(position, self.goal.position)
        try:
            ahead = Lookahead(journal, span, state, cut, context.peers.abandoned)
        except UnreadableFile as error:
            raise Diverged(str(error)) from error
        code = context.user_object.code
        if any(is_edited(each, code, is_new_launch=self.is_new_launch) for each in ahead.codes):
            raise Diverged(
                "its code has changed, and new code must not compute finished steps again"
            )
        return Source(position, state, base, ahead)

    def _open(self, position: int, *, is_a_copy: bool) -> tuple[ReplayState, Base]:
        path, rank = self.goal.history.checkpoint(position), self.goal.history.rank
        opened = self._copies.open(position) if is_a_copy else Checkpoint(path, rank, whole=False)
        budget, is_rank = self._context.launch.budget, self._context.identity.size > 0
        state, skeleton = read_replay_state(opened, budget, is_rank=is_rank)
        return state, Base(opened, skeleton, is_a_copy=is_a_copy)
