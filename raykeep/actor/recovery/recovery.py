"""Recovers an actor from the newest copy or checkpoint that is sound, and the journal after it."""

import gc
import logging
import math
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from raykeep.actor.checking.noise_check import ReplayAgain
from raykeep.actor.checking.state_check import Recorded, StateCheck
from raykeep.actor.process.audit import diverge_if_asked
from raykeep.actor.process.user_object import UserObject, setup_key
from raykeep.actor.process.waits import ReplayWatch
from raykeep.actor.recovery.earlier_replays import EarlierReplays
from raykeep.actor.recovery.file_recovery import FileRecovery
from raykeep.actor.recovery.new_setup import NewSetup
from raykeep.actor.recovery.recovered import Recovered
from raykeep.actor.recovery.replay_pass import ReplayPass, SucceededInReplay
from raykeep.actor.recovery.replayer import CallReplayer
from raykeep.actor.recovery.sound_copies import SoundCopies
from raykeep.actor.saving.arena import MID_STEP
from raykeep.actor.saving.checkpoint_format import read_replay_state
from raykeep.actor.saving.stored_values import with_refs_restored
from raykeep.calls.serialization import Packed
from raykeep.change.values import NewSettings
from raykeep.checkpoint.errors import Damaged, Unreadable
from raykeep.checkpoint.reader import Checkpoint
from raykeep.context import Launch
from raykeep.distributed.coordinator import Coordinator, highest
from raykeep.distributed.peers import Peers
from raykeep.errors import Diverged
from raykeep.fast_tier.client import Space
from raykeep.replay.lookahead import Lookahead
from raykeep.replay.records import Record, built_by
from raykeep.replay.resize import Resize
from raykeep.replay.skips import agreed_methods, finished_everywhere
from raykeep.replay.state import ReplayState
from raykeep.state import rebuilding, restore, rng
from raykeep.state.blocks import LoadedBlocks
from raykeep.state.trees import Fingerprint
from raykeep.state.user_code import is_edited
from raykeep.store.documents import UnreadableFile
from raykeep.store.folder import History
from raykeep.store.journal import segments
from raykeep.store.lease import Lease
from raykeep.store.pulse import LOADING, REPLAYING, SETTING_UP, PulseWriter

logger = logging.getLogger(__name__)

_Start = tuple[int | None, bool]  # a position, and whether it is that of a copy in the fast tier


@dataclass(frozen=True)
class Target:
    """Where a recovery must get to."""

    position: int
    marked: int  # where the journal was at the last finished step
    rehearsed: list[Record] | None = None  # on a resume, the setup calls that the script has made
    resize: Resize | None = None
    is_oldest: bool = False  # it is a resume, and no recent snapshot is older
    settings: NewSettings = field(default_factory=NewSettings)  # at that step, and now
    space: Space | None = None  # whose copies it may load


class _Base(NamedTuple):
    """A checkpoint to start from, with the skeleton of the user's state in it."""

    checkpoint: Checkpoint
    skeleton: Packed


class Recovery:
    """A group's ranks recover together, from the same checkpoint. It changes no journal."""

    def __init__(
        self,
        user_object: UserObject,
        replayer: CallReplayer,
        history: History,
        target: Target,
        *,
        coordinator: Coordinator,
        peers: Peers,
        lease: Lease,
        pulse: PulseWriter,
        watch: ReplayWatch,
        earlier: EarlierReplays,
        launch: Launch,
        label: str,
    ) -> None:
        self._user_object = user_object
        self._replayer = replayer
        self._history = history
        self._target = target
        self._coordinator = coordinator
        self._peers = peers
        self._lease = lease
        self._pulse = pulse
        self._watch = watch
        self._launch = launch
        self._budget = launch.budget
        self._earlier = earlier
        self._trusts_mid_step = earlier.trust_mid_step()
        self._is_from_mid_step = False  # the present pass
        self._label = label
        self._failing: set[str] = set()  # methods whose failed calls are not replayed
        self._at_the_old_size: dict[float, Record] = {}  # the setup calls, before a resize
        self.has_begun = False  # to change the user's object

    def run(self) -> Recovered:
        """Recover from the newest checkpoint that is not damaged, or from the journal's start."""
        history, launch, space = self._history, self._launch, self._target.space
        own = history.path if history.path.parent == launch.folder.actors else history.path.parent
        with (
            self._user_object.files.recovering(own, history.rank, self._lease),
            ExitStack() as stack,
        ):
            held = None if space is None else space.open()
            self._copies = SoundCopies(
                held and stack.enter_context(held),
                history,
                self._target.position,
                mid_step=self._trusts_mid_step,
            )
            return self._from_the_newest()

    def _from_the_newest(self) -> Recovered:
        target, folder = self._target, self._history.journal

        def choose(ranks: list[tuple[bool, list[int]]]) -> tuple[list[_Start], int]:
            if target.resize is not None:  # no journal can be replayed at another size
                return [(target.position, False)], 0
            usable = [each for each in self._history.checkpoints() if each <= target.position]
            copied = set.intersection(*(set(positions) for _, positions in ranks))
            found = [*((at, False) for at in usable), *((at, True) for at in copied)]
            starts: list[_Start] = [*sorted(found, reverse=True), (None, False)]
            return starts if all(is_whole for is_whole, _ in ranks) else starts[:-1], target.marked

        own = segments(folder)[:1] == [0], self._copies.positions()
        starts, cut = self._coordinator.agree(lambda: own, choose)
        damaged: dict[int, Damaged] = {}
        reasons, notes = [], []
        for position, is_a_copy in starts:
            try:
                start = position, is_a_copy
                recovered = self._run_from(start, cut if self._coordinator.size else math.inf)
            except Damaged as error:
                logger.info("cannot recover from checkpoint %s: %s", position, error)
                if is_a_copy:
                    self._copies.are_damaged = True
                    notes = [f"passed over the fast tier: {error}"]
                else:
                    damaged[position or 0] = error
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
        raise Diverged(
            f"no checkpoint can be loaded: {text or f'there is none in {folder.parent}'}"
        )

    def _set_aside(self, position: int) -> None:
        path = self._history.checkpoint(position)
        if self._history.rank == 0 and (taken := self._lease.take_in(path)):
            self._lease.put(taken, path.with_name(taken.name.replace(".", ".damaged-")))

    def _run_from(self, start: _Start, cut: float) -> Recovered:
        while True:
            try:
                return self._one_pass(*start, cut)
            except SucceededInReplay as call:
                logger.info("starting over, without the calls of %s that had raised", call.method)
                self._failing.add(call.method)
                self._user_object.reset()
            except Diverged as error:
                if self._is_from_mid_step:  # so its later calls may have needed what it left out
                    logger.info("%s starts again from the end of a step: %s", self._label, error)
                    self._earlier.restart_from_a_step_end()
                raise

    def _one_pass(self, position: int | None, is_a_copy: bool, cut: float) -> Recovered:
        coordinator, target, start = self._coordinator, self._target, position or 0
        logger.info(
            "recovering %s from checkpoint %s, up to record %d",
            *(self._history.journal, position, target.position),
        )
        self._is_from_mid_step = False
        state, base, ahead = coordinator.on_each_rank(partial(self._read, position, is_a_copy, cut))
        skipped = ahead.skips.positions(
            coordinator.agree(ahead.skips.proposal, agreed_methods),
            coordinator.agree(ahead.skips.push_counts, finished_everywhere),
        )
        result = Recovered(state, start, base.checkpoint.manifest.layout["step"] if base else None)
        result.is_a_copy, result.trusts_mid_step = is_a_copy, self._trusts_mid_step
        result.unknown_from = coordinator.agree(
            lambda: None if ahead.ends_in_a_call else ahead.published, highest
        )
        self._is_from_mid_step = bool(base and base.checkpoint.manifest.layout.get(MID_STEP))
        built, new_setup = built_by(ahead.setups.values()), self._new_setup(ahead)
        if new_setup is not None and target.resize is None:
            ahead.substitute(new_setup.substitutes)
            result.setups = new_setup.substitutes

        self.has_begun = True
        self._replayer.start_over()
        check = StateCheck(self._user_object)
        replay = ReplayPass(
            self._replayer, ahead, result, check, self._watch, skipped, self._failing
        )
        self._pulse.between_calls(SETTING_UP)
        self._peers.passed_barrier(0)
        replay.build(
            self._reuse_or_reset(ahead, start),
            restoring=base is not None and target.rehearsed is None,
            is_last_resort=target.is_oldest and start == target.position,
        )
        if new_setup is not None:
            new_setup.set_aside()
        is_resume = target.rehearsed is not None
        files = FileRecovery(self._user_object, state.as_saved, self._budget, is_resume=is_resume)
        with files:
            if base is not None:
                self._pulse.between_calls(LOADING)
                self._load_and_compare(base, files, check, result, built)

            self._pulse.between_calls(REPLAYING)
            self._peers.passed_barrier(start)
            began = time.monotonic()
            replay.run(self._peers)
            self._judge(check, time.monotonic() - began)
            # In a recovery a peer may still need this rank for a call, so they cannot meet here.
            (coordinator if is_resume else Coordinator()).on_each_rank(files.after_replay)
        result.notes += files.notes
        rng.restore(state.generators)
        result.check, result.verdict = check.outcome, check.verdict()
        result.notes += check.warnings()
        if new_setup is not None:
            notes, result.is_altered = new_setup.apply(coordinator)
            result.notes += notes
            result.arguments = None if target.resize else new_setup.arguments
            result.drawn = rng.changes(rng.capture(), state.generators)
        return result

    def _new_setup(self, ahead: Lookahead) -> NewSetup | None:
        if (rehearsed := self._target.rehearsed) is None:
            return None
        is_resized = self._target.resize is not None
        return NewSetup(
            self._user_object,
            self._at_the_old_size if is_resized else ahead.setups,
            rehearsed,
            self._target.settings,
            is_new_code=ahead.code not in (None, self._user_object.code),
            is_resized=is_resized,
        )

    def _load_and_compare(
        self,
        base: _Base,
        files: FileRecovery,
        check: StateCheck,
        result: Recovered,
        built: Fingerprint,
    ) -> None:
        target, state = self._target, result.state
        saved = None
        if state.as_saved is not None and target.resize is None:
            saved = Recorded(state.as_saved, state.digest_as_saved)
        state.as_saved = state.digest_as_saved = None
        is_snapshot = target.rehearsed is not None and result.position == target.position
        rng.restore(state.generators)  # for the process-wide settings under which it was saved
        self._load(base, files)
        check.leave_out(files.before_replay())
        if diverge_if_asked(self._user_object.actor, self._label):
            self._is_from_mid_step = False  # as the drill wants to see the job go back
        check.after_load(
            saved,
            state.in_state_dicts,
            built,
            is_last_resort=is_snapshot and not result.is_a_copy,
            is_mid_step=self._is_from_mid_step,
        )

    def _judge(self, check: StateCheck, seconds: float) -> None:
        """Have a new process replay again, if that is needed. It may choose other kernels too."""
        try:
            check.finish(self._earlier.of)
        except ReplayAgain as again:
            logger.info("%s differs from the record, and is replayed again", self._label)
            self._earlier.restart_with(again.found, seconds)
            raise

    def _read(
        self, position: int | None, is_a_copy: bool, cut: float
    ) -> tuple[ReplayState, _Base | None, Lookahead]:
        """Open the checkpoint at `position`, if any, and read ahead in the journal after it."""
        resize, rank, is_rank = self._target.resize, self._history.rank, self._coordinator.size > 0
        state, base = ReplayState(is_rank), None
        if position is not None:
            source = rank if resize is None else resize.source(rank)
            path = self._history.checkpoint(position)
            if is_a_copy:
                checkpoint = self._copies.open(position)
            else:
                checkpoint = Checkpoint(path, source, whole=resize is not None)
            state, skeleton = read_replay_state(checkpoint, self._budget, is_rank=is_rank)
            base = _Base(checkpoint, skeleton)
            if resize is not None:
                self._at_the_old_size = dict(state.setup_calls.setups)
                state = resize.adapt(state, rank, position)
        span = range(position or 0, self._target.position)
        try:
            ahead = Lookahead(self._history.journal, span, state, cut, self._peers.abandoned)
        except UnreadableFile as error:
            raise Diverged(str(error)) from error
        code, is_resume = self._user_object.code, self._target.rehearsed is not None
        if any(is_edited(each, code, is_new_launch=is_resume) for each in ahead.codes):
            raise Diverged(
                "its code has changed, and new code must not compute finished steps again"
            )
        return state, base, ahead

    def _load(self, base: _Base, files: FileRecovery) -> None:
        logger.info("loading %s", base.checkpoint.folder)
        read = partial(LoadedBlocks, self._user_object.live_objects, base.checkpoint, self._budget)
        resized = self._target.resize is not None
        settle = partial(files.before_load, base.checkpoint)
        blocks = self._coordinator.on_each_rank(partial(read, settle_files=settle, resized=resized))
        refs = partial(with_refs_restored, base.skeleton, base.checkpoint, self._budget)
        try:
            restore.restore(self._user_object.actor, blocks, self._coordinator.on_each_rank(refs))
        except rebuilding.OtherSize as error:
            raise files.for_another_size(*error.args) from None

    def _reuse_or_reset(self, ahead: Lookahead, start: int) -> set[float]:
        """Keep the object that a resumed driver has built, if the same setup calls built it.

        Returns the positions of the setup calls that then need not run again.
        """
        user_object = self._user_object
        setups = {at: each for at, each in ahead.setups.items() if at < start}
        wanted = [setup_key(each.header, each.arguments) for each in setups.values() if each.header]
        differs = user_object.setups != wanted[: len(user_object.setups)]
        if self._coordinator.agree(lambda: differs, any):
            user_object.reset()
            gc.collect()
        return set(list(setups)[: len(user_object.setups)])
