"""Defines the stages of one try at a recovery: build the object, load its state, and replay."""

import gc
import logging
import time
from functools import partial
from typing import NamedTuple

from raykeep.actor.checking.noise_check import ReplayAgain
from raykeep.actor.checking.state_check import Recorded, StateCheck
from raykeep.actor.process.actor_context import ActorContext
from raykeep.actor.process.user_object import setup_key
from raykeep.actor.recovery.earlier_replays import EarlierReplays
from raykeep.actor.recovery.file_recovery import FileRecovery
from raykeep.actor.recovery.journal_replay import JournalReplay
from raykeep.actor.recovery.recovered import Recovered
from raykeep.actor.recovery.replayer import CallReplayer
from raykeep.actor.saving.arena import MID_STEP
from raykeep.actor.saving.stored_values import with_refs_restored
from raykeep.calls.serialization import Packed
from raykeep.checkpoint.reader import Checkpoint
from raykeep.distributed.coordinator import Coordinator, highest
from raykeep.replay.lookahead import Lookahead
from raykeep.replay.records import built_by
from raykeep.replay.skips import agreed_methods, finished_everywhere
from raykeep.replay.state import ReplayState
from raykeep.state import rebuilding, restore, rng
from raykeep.state.blocks import LoadedBlocks
from raykeep.store.pulse import LOADING, REPLAYING, SETTING_UP

logger = logging.getLogger(__name__)


class Base(NamedTuple):
    """A copy or a checkpoint to load, with the skeleton of the user's state in it."""

    checkpoint: Checkpoint
    skeleton: Packed
    is_a_copy: bool = False
    is_of_another_size: bool = False


class Source(NamedTuple):
    """What a pass has read before it touches the user's object."""

    position: int
    state: ReplayState  # at that position
    base: Base | None  # None at the journal's beginning
    ahead: Lookahead


class RecoveryPass:
    """Call `build`, and then `load_and_replay`. What they find is in `result`.

    It leaves out the harmless failures of the `failing` methods.
    """

    def __init__(
        self, context: ActorContext, source: Source, replayer: CallReplayer, failing: set[str]
    ) -> None:
        self._context = context
        self.source = source
        (position, state, base, ahead), agree = source, context.coordinator.agree
        skipped = ahead.skips.positions(
            agree(ahead.skips.proposal, agreed_methods),
            agree(ahead.skips.push_counts, finished_everywhere),
        )
        layout = base.checkpoint.manifest.layout if base else {}
        self.result = Recovered(state, position, layout.get("step"), bool(base and base.is_a_copy))
        published = None if ahead.ends_in_a_call else ahead.published
        self.result.unknown_from = agree(lambda: published, highest)
        self._built = built_by(ahead.setups.values())  # before a resume replaces any of those
        self._check = StateCheck(context.user_object)
        self._replay = JournalReplay(replayer, ahead, self.result, self._check, skipped, failing)
        self.is_from_mid_step = bool(layout.get(MID_STEP))
        self.has_begun = False  # to change the user's object

    def build(self, *, restoring: bool, is_last_resort: bool = False) -> None:
        """Make `__init__`, the setup calls and the `latest` calls from before the start again."""
        context, self.has_begun = self._context, True
        context.outbox.clear()  # of the calls that an earlier pass has sent
        context.pulse.between_calls(SETTING_UP)
        context.peers.passed_barrier(0)
        done = self._reuse_or_reset()
        self._replay.build(done, restoring=restoring, is_last_resort=is_last_resort)

    def load_and_replay(self, *, is_resume: bool, is_snapshot: bool = False) -> None:
        """Load the base into the object, replay the calls after it, and check the state."""
        context, result = self._context, self.result
        files = FileRecovery(context, result.state.as_saved or {}, is_resume=is_resume)
        with files:
            if self.source.base is not None:
                context.pulse.between_calls(LOADING)
                self._load_and_compare(self.source.base, files, is_snapshot=is_snapshot)
            context.pulse.between_calls(REPLAYING)
            context.peers.passed_barrier(result.position)
            began = time.monotonic()
            self._replay.run(context.peers)
            self._judge(time.monotonic() - began)
            # After a death a peer may still need this rank for a call, so they cannot meet here.
            (context.coordinator if is_resume else Coordinator()).on_each_rank(files.after_replay)
        rng.restore(result.state.generators)
        result.check, result.verdict = self._check.outcome, self._check.verdict()
        result.notes += files.notes + self._check.warnings()

    def _reuse_or_reset(self) -> set[float]:
        """Keep the object that a resumed driver has built, if the same setup calls built it.

        Returns the positions of the setup calls that then need not run again.
        """
        user_object, (start, _, _, ahead) = self._context.user_object, self.source
        setups = {at: each for at, each in ahead.setups.items() if at < start}
        wanted = [setup_key(each.header, each.arguments) for each in setups.values() if each.header]
        differs = user_object.setups != wanted[: len(user_object.setups)]
        if self._context.coordinator.agree(lambda: differs, any):
            user_object.reset()
            gc.collect()
        return set(list(setups)[: len(user_object.setups)])

    def _load_and_compare(self, base: Base, files: FileRecovery, *, is_snapshot: bool) -> None:
        user_object, state, saved = self._context.user_object, self.result.state, None
        if state.as_saved is not None and not base.is_of_another_size:
            saved = Recorded(state.as_saved, state.digest_as_saved)
        state.as_saved = state.digest_as_saved = None
        rng.restore(state.generators)  # for the process-wide settings under which it was saved
        self._load(base, files)
        self._check.leave_out(files.before_replay())
        if user_object.observer.after_load(user_object.actor):
            self.is_from_mid_step = False  # what differs now is no fault of such a copy
        self._check.after_load(
            saved,
            state.in_state_dicts,
            self._built,
            is_last_resort=is_snapshot and not base.is_a_copy,
            is_mid_step=self.is_from_mid_step,
        )

    def _load(self, base: Base, files: FileRecovery) -> None:
        logger.info("loading %s", base.checkpoint.folder)
        user_object, budget = self._context.user_object, self._context.launch.budget
        on_each_rank = self._context.coordinator.on_each_rank
        read = partial(LoadedBlocks, user_object.live_objects, base.checkpoint, budget)
        settle = partial(files.before_load, base.checkpoint)
        blocks = on_each_rank(partial(read, settle_files=settle, resized=base.is_of_another_size))
        refs = partial(with_refs_restored, base.skeleton, base.checkpoint, budget)
        try:
            restore.restore(user_object.actor, blocks, on_each_rank(refs))
        except rebuilding.OtherSize as error:
            raise files.for_another_size(*error.args) from None

    def _judge(self, seconds: float) -> None:
        """Have a new process replay again, if that is needed. It may choose other kernels too."""
        earlier, label = EarlierReplays(self._context), self._context.identity.label
        try:
            self._check.finish(earlier.of)
        except ReplayAgain as again:
            logger.info("%s differs from the record, and is replayed again", label)
            earlier.restart_with(again.found, seconds)
            raise
