"""Goes once through the calls of a recovery, and has the state checked after each."""

from collections.abc import Collection
from functools import partial
from typing import Any

from raykeep.actor.checking.read_check import DEAR_SECONDS
from raykeep.actor.checking.state_check import Recorded, StateCheck, is_exhaustive
from raykeep.actor.recovery.recovered import Recovered
from raykeep.actor.recovery.replayer import CallReplayer, Replayed, ReplayFailed
from raykeep.calls.methods import Kind
from raykeep.calls.serialization import has_dead_handle
from raykeep.checkpoint.errors import Damaged
from raykeep.distributed.peers import Peers
from raykeep.errors import Diverged
from raykeep.replay.lookahead import Lookahead
from raykeep.replay.records import Record
from raykeep.state import mending, trees
from raykeep.state.live_objects import LiveObjects
from raykeep.state.mendable import set_generators
from raykeep.state.trees import Fingerprint
from raykeep.util.log import ignoring

_UNCHECKED = "@unchecked"  # among the `failing`: leaving such read-only calls out has failed


class SucceededInReplay(Exception):
    """A call that had raised, as for lack of memory, has taken effect. Start over without it.

    It also has a pass start over with the unchecked read-only calls that it had left out.
    """

    def __init__(self, method: str) -> None:
        super().__init__(method)
        self.method = method


class JournalReplay:
    """It leaves out the positions in `skipped`, and harmless failures of the `failing` methods."""

    def __init__(
        self,
        replayer: CallReplayer,
        ahead: Lookahead,
        result: Recovered,
        check: StateCheck,
        skipped: Collection[int],
        failing: Collection[str],
    ) -> None:
        self._replayer = replayer
        self._ahead = ahead
        self._result = result
        self._state = result.state
        self._check = check
        self._watch = replayer.watch
        self._skipped = skipped
        self._failing = failing
        self._owed: set[str] = set()  # the slots of skipped `latest` calls, until one is made
        self._has_left_out_a_read = False  # that was unchecked, and could be made again
        # Of the records after the last digest: the state before the first unchecked call, and
        # whether any other than such a call that was made again may have changed it.
        self._before_the_reads: Fingerprint | None = None
        self._has_other_changes = False
        self._half_made = ""  # as in a record, until another has the state between calls

    def build(self, done: Collection[float], *, restoring: bool, is_last_resort: bool) -> None:
        """Make the setup and `latest` calls from before the checkpoint, except those `done`."""
        ahead, calls = self._ahead, self._state.setup_calls
        calls.substitute({at: r for at, r in ahead.setups.items() if at < self._result.position})
        for at, record in calls.in_order():
            if (
                record.arguments
                and record.kind == Kind.LATEST
                and has_dead_handle(record.arguments)
            ):
                self._result.notes.append(
                    f"the last call of {record.method} was given a plain actor of an earlier job, "
                    "so it is not made again; make it in the loop, or make that method @setup"
                )
            elif at not in self._skipped and at not in done:
                is_setup = record.kind == Kind.SETUP
                replay = partial(self._replayer.replay, record, int(at), record.before, ahead)
                try:
                    replay(builds=True, restoring=restoring and is_setup)
                except Diverged as error:
                    # Versions share files, so one damaged file may have taken every snapshot's.
                    if is_setup or not is_last_resort or not isinstance(error.__cause__, Damaged):
                        raise
                    text = (
                        f"the last call of {record.method} cannot be made again, so publish anew "
                        f"and make it before any other to this actor: {error.__cause__}"
                    )
                    self._result.unmade[record.slot] = text
                    self._result.notes.append(text)

    def run(self, peers: Peers) -> None:
        """Replay the journal after the checkpoint."""
        try:
            self._run(peers)
        except Diverged:
            if self._has_left_out_a_read and not self._state.is_rank:
                raise SucceededInReplay(_UNCHECKED) from None
            raise
        if self._half_made:
            raise Diverged(
                f"read-only calls of {self._half_made}, and so may others that were under way, "
                "which would now change it again. Make that transient, or remove the decorator"
            )
        if self._before_the_reads is not None and not self._has_other_changes:
            self._clear_the_last_reads(self._before_the_reads)

    def _run(self, peers: Peers) -> None:
        result, ahead = self._result, self._ahead
        added = {at: each for at, each in ahead.setups.items() if at % 1}
        with self._watch.running():
            for at, record, size in ahead.records():
                was_run = record.type == "call" and self._replay(at, record)
                if at >= ahead.last_digest and not (record.unchecked and was_run):
                    is_changing = record.type == "call" and record.kind != Kind.READONLY
                    self._has_other_changes |= record.unchecked or is_changing
                if record.half_made or (record.fingerprint is not None and not record.unchecked):
                    self._half_made = record.half_made
                if record.drawn and record.fingerprint is not None:
                    actor, live_objects = self._objects()
                    set_generators(actor, live_objects, self._state.fingerprint, record.drawn)
                self._state.apply(at, record)
                self._compare(record, was_run=was_run)
                for setup in (each for place, each in added.items() if int(place) == at):
                    self._replayer.replay(setup, at, setup.before, ahead, builds=True)
                    self._check.after_setup(Recorded(self._state.fingerprint, None))
                result.cost.add(record, size)
                if record.type != "intent":
                    result.intent = None
                elif result.intent is None or record.arguments is not None:
                    result.intent = record
                if record.step is not None:
                    peers.passed_barrier(at + 1)
        running = result.intent and result.intent.call_id
        result.effects = {key: each for key, each in ahead.effects.items() if key[0] == running}

    def _replay(self, at: int, record: Record) -> bool:
        """Replay a call unless it is to be left out, and say which."""
        if at in self._skipped:
            if record.kind == Kind.LATEST:
                self._owed.add(record.slot)
            return False
        if record.method in self._failing and self._is_harmless_failure(record):
            return False
        self._owed.discard(record.slot)
        rng_states, ahead = self._state.generators | record.before, self._ahead
        if record.unchecked and at >= ahead.last_digest and self._before_the_reads is None:
            self._before_the_reads = self._replayer.user_object.fingerprint().fingerprint
        if record.is_optional and not self._state.is_rank:
            return self._replay_in_case(at, record)
        if record.kind == Kind.SETUP:
            replayed = self._replayer.replay(ahead.setups[at], at, rng_states, ahead, builds=True)
        else:
            with self._watch.over(record.method, record.seconds):
                replayed = self._replayer.replay(record, at, rng_states, ahead)
        self._result.replayed += record.method != "__init__"
        if replayed is Replayed.OTHER_RESULT:
            self._result.other_results[record.method] += 1
        elif replayed is Replayed.SUCCEEDED:
            self._on_success(record)
        return True

    def _replay_in_case(self, at: int, record: Record) -> bool:
        """Make an unchecked call again if it is cheap and no digest follows, or on a second try."""
        is_due = at >= self._ahead.last_digest and record.seconds < DEAR_SECONDS
        if not is_due and _UNCHECKED not in self._failing:
            self._has_left_out_a_read = True
            return False
        rng_states = self._state.generators | record.before
        with ignoring(Diverged, ReplayFailed), self._watch.over(record.method, record.seconds):
            self._replayer.replay(record, at, rng_states, self._ahead)
            self._result.replayed += 1
            return True
        return False

    def _clear_the_last_reads(self, before: Fingerprint) -> None:
        """Compare with the last digest after all, if the calls since have changed nothing more."""
        state, user_object = self._state, self._replayer.user_object
        taken = user_object.fingerprint()
        moved = trees.changes(taken.fingerprint, before).keys()
        is_as_recorded = moved.isdisjoint(trees.changes(taken.fingerprint, state.fingerprint))
        if is_as_recorded and user_object.digest(taken, {}).entries == state.digest:
            self._check.after_call(Recorded(state.fingerprint, state.digest), "")

    def _objects(self) -> tuple[Any, LiveObjects]:
        return self._replayer.user_object.actor, self._replayer.user_object.live_objects

    def _is_harmless_failure(self, record: Record) -> bool:
        """Say whether a call raised, and left only what its fingerprint can put back."""
        has_raised = record.outcome is not None and record.outcome.failed and not record.refused
        is_plain = record.fingerprint is not None and all(len(k) == 1 for k in record.fingerprint)
        return has_raised and is_plain and all(call in self._ahead.replies for call in record.sent)

    def _on_success(self, record: Record) -> None:
        """A rank cannot start over alone. It goes on only if the next check can miss nothing."""
        if self._state.is_rank and is_exhaustive(self._state.fingerprint):
            return
        if not self._state.is_rank and self._is_harmless_failure(record):
            raise SucceededInReplay(record.method)
        raise Diverged(f"{record.method} had raised, and its replay got further")

    def _compare(self, record: Record, *, was_run: bool) -> None:
        state = self._state
        wanted = Recorded(state.fingerprint, None if record.digest is None else state.digest)
        if record.fingerprint is None or self._owed:
            is_changing = was_run and record.kind != Kind.READONLY
            self._check.passed(is_call=is_changing or record.unchecked)
            if record.fingerprint and record.kind in (Kind.READONLY, None) and record.step is None:
                # The `latest` call that is owed may have no fingerprint to mend these by.
                now = self._replayer.user_object.fingerprint().fingerprint
                own = {key: data for key, data in record.fingerprint.items() if data is not None}
                mending.mend(*self._objects(), now, now | own, set())
        elif record.kind == Kind.SETUP:
            self._check.after_setup(wanted)
        elif record.code is not None:
            self._check.after_a_resume(wanted)
        else:
            try:
                self._check.after_call(wanted, record.method)
                self._result.other_results.clear()  # as the state has now been judged
                self._check.passed(is_call=record.unchecked and self._check.outcome is not None)
            except Diverged:
                if was_run and not self._state.is_rank and self._is_harmless_failure(record):
                    raise SucceededInReplay(record.method) from None  # it raised, but later on
                raise
