"""Recovers an actor: runs its setup calls, loads a sound checkpoint, and replays the journal."""

import gc
import logging
import math
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from raykeep.actor.checkpoint_format import read_replay_state
from raykeep.actor.replayer import CallReplayer
from raykeep.actor.user_object import UserObject, setup_key
from raykeep.calls.serialization import Packed
from raykeep.checkpoint.errors import Damaged
from raykeep.checkpoint.reader import Checkpoint
from raykeep.distributed.coordinator import Coordinator
from raykeep.distributed.peers import Peers
from raykeep.errors import RaykeepError
from raykeep.replay.cost import ReplayCost
from raykeep.replay.lookahead import Lookahead
from raykeep.replay.records import Record
from raykeep.replay.resize import Resize
from raykeep.replay.skips import agreed_methods
from raykeep.replay.state import ReplayState
from raykeep.state import restore, rng
from raykeep.state.blocks import LoadedBlocks
from raykeep.store.folder import History
from raykeep.store.journal import Journal, segments
from raykeep.store.lease import Lease
from raykeep.store.pulse import LOADING, REPLAYING, SETTING_UP, PulseWriter

logger = logging.getLogger(__name__)


@dataclass
class Recovered:
    """The result of a recovery."""

    state: ReplayState
    position: int  # of the checkpoint
    step: int | None  # of the checkpoint; None if there was none
    cost: ReplayCost = field(default_factory=ReplayCost)
    intent: Record | None = None  # the call that was running, if it had called other actors
    replayed: int = 0
    diverged: Counter[str] = field(default_factory=Counter)
    damage: list[str] = field(default_factory=list)

    def summary(self) -> str:
        start = "started it anew" if self.step is None else f"restored step {self.step}"
        calls = f"{self.replayed} call{'s' * (self.replayed != 1)}"
        return "; ".join([f"{start} and replayed {calls}", *self.warnings(), "no step lost"])

    def warnings(self) -> list[str]:
        return [f"passed over a checkpoint: {error}" for error in self.damage] + [
            f"{method} gave another result than at first in {count} of its replays"
            for method, count in self.diverged.items()
        ]


class _Base(NamedTuple):
    """A checkpoint to start from, with the skeleton of the user's state in it."""

    checkpoint: Checkpoint
    skeleton: Packed


class Recovery:
    """A group's ranks recover together, from the same checkpoint."""

    def __init__(
        self,
        user_object: UserObject,
        replayer: CallReplayer,
        history: History,
        journal: Journal,
        *,
        coordinator: Coordinator,
        peers: Peers,
        lease: Lease,
        pulse: PulseWriter,
        budget: int,
        resize: Resize | None,
    ) -> None:
        self._user_object = user_object
        self._replayer = replayer
        self._history = history
        self._journal = journal
        self._coordinator = coordinator
        self._peers = peers
        self._lease = lease
        self._pulse = pulse
        self._budget = budget
        self._resize = resize

    def run(self, marked_position: int) -> Recovered:
        """Recover from the newest checkpoint that is not damaged, or from the journal's start.

        `marked_position` is where the journal was at the last finished step.
        """

        def choose(journals_are_whole: list[bool]) -> tuple[list[int | None], int]:
            if self._resize is not None:  # no journal can be replayed at another size
                return [self._journal.position], 0
            starts: list[int | None] = list(reversed(self._history.checkpoints()))
            return [*starts, None] if all(journals_are_whole) else starts, marked_position

        folder = self._history.journal
        starts, cut = self._coordinator.agree(lambda: segments(folder)[0] == 0, choose)
        damaged: dict[int, Damaged] = {}
        for position in starts:
            try:
                recovered = self._run_from(position, cut if self._coordinator.size else math.inf)
            except Damaged as error:
                logger.info("cannot recover from checkpoint %s: %s", position, error)
                damaged[position or 0] = error
                continue
            # Set aside only now that there is a way without them: the error may have been passing.
            for bad, reason in damaged.items():
                self._set_aside(bad)
                recovered.damage.append(str(reason))
            return recovered
        reasons = "; ".join(map(str, damaged.values())) or f"there is none in {self._history.path}"
        raise RaykeepError(f"no checkpoint can be loaded: {reasons}")

    def _set_aside(self, position: int) -> None:
        path = self._history.checkpoint(position)
        if self._history.rank == 0 and (taken := self._lease.take_in(path)):
            self._lease.put(taken, path.with_name(taken.name.replace(".", ".damaged-")))

    def _run_from(self, position: int | None, cut: float) -> Recovered:
        coordinator, start = self._coordinator, position or 0
        logger.info(
            "recovering %s from checkpoint %s, up to record %d",
            *(self._history.journal, position, self._journal.position),
        )
        state, base, ahead = coordinator.on_each_rank(partial(self._read, position, cut))
        skipped = ahead.skips.positions(coordinator.agree(ahead.skips.proposal, agreed_methods))
        result = Recovered(state, start, base.checkpoint.manifest.layout["step"] if base else None)

        def replay(record: Record, at: int, rng_states: rng.RngStates) -> None:
            if not self._replayer.replay(record, at, rng_states, ahead):
                result.diverged[record.method] += 1

        self._pulse.between_calls(SETTING_UP)
        done = self._reuse_or_reset(state)
        self._peers.passed_barrier(0)
        for at, record in state.setup_calls.in_order():
            if at not in skipped and at not in done:
                replay(record, at, record.before)

        if base is not None:
            self._pulse.between_calls(LOADING)
            self._load(base)

        self._pulse.between_calls(REPLAYING)
        self._peers.passed_barrier(start)
        for at, record, size in ahead.records():
            if record.type == "call" and at not in skipped:
                replay(record, at, state.generators | record.before)
                result.replayed += record.method != "__init__"
            state.apply(at, record)
            result.cost.add(record, size)
            result.intent = record if record.type == "intent" else None
            if record.step is not None:
                self._peers.passed_barrier(at + 1)
        rng.restore(state.generators)
        return result

    def _read(
        self, position: int | None, cut: float
    ) -> tuple[ReplayState, _Base | None, Lookahead]:
        """Open the checkpoint at `position`, if any, and read ahead in the journal after it."""
        resize, rank, is_rank = self._resize, self._history.rank, self._coordinator.size > 0
        state, base = ReplayState(is_rank), None
        if position is not None:
            source = rank if resize is None else resize.source(rank)
            path = self._history.checkpoint(position)
            checkpoint = Checkpoint(path, source, whole=resize is not None)
            state, skeleton = read_replay_state(checkpoint, self._budget, is_rank=is_rank)
            base = _Base(checkpoint, skeleton)
            if resize is not None:
                state = resize.adapt(state, rank, position)
        ahead = Lookahead(self._journal, position or 0, state, cut, self._peers.abandoned)
        return state, base, ahead

    def _load(self, base: _Base) -> None:
        logger.info("loading %s", base.checkpoint.folder)
        read = partial(LoadedBlocks, self._user_object.live_objects, base.checkpoint, self._budget)
        blocks = self._coordinator.on_each_rank(partial(read, resized=self._resize is not None))
        restore.restore(self._user_object.actor, blocks, base.skeleton)

    def _reuse_or_reset(self, state: ReplayState) -> set[int]:
        """Keep the object that a resumed driver has built, if the same setup calls built it.

        Returns the positions of the setup calls that then need not run again.
        """
        user_object, setups = self._user_object, state.setup_calls.setups
        wanted = [setup_key(each.header, each.arguments) for each in setups.values() if each.header]
        differs = user_object.setups != wanted[: len(user_object.setups)]
        if self._coordinator.agree(lambda: differs, any):
            user_object.reset()
            gc.collect()
        return set(list(setups)[: len(user_object.setups)])
