"""Takes the fingerprints and digests that go into the journal, within a small share of the time.

Most actors get both after every changing call. One with a large state or very many objects, and
short calls, gets fewer. A step's end and a copy in the fast tier always have both.
"""

import time
from collections.abc import Mapping

from raykeep.actor.checking.state_check import Recorded
from raykeep.actor.process.user_object import UserObject
from raykeep.calls.methods import Kind
from raykeep.checkpoint.scanner import Scan
from raykeep.replay.records import Record
from raykeep.replay.state import ReplayState
from raykeep.state import samples, trees
from raykeep.state.fingerprint import Taken
from raykeep.util.log import ignoring

_SHARE_OF_THE_TIME = 0.008
_SECONDS_A_CALL = 5e-5
_MOST_CREDIT = 1.0
_TRIES = 3  # at a digest of a state that a thread changes


class Allowance:
    """The seconds that may be spent on looks at the state: a share of the time, and a reserve."""

    def __init__(self) -> None:
        self.credit, self._credited_at = _MOST_CREDIT, time.perf_counter()

    @staticmethod
    def share_of(seconds: float) -> float:
        return _SHARE_OF_THE_TIME * seconds

    def earn(self, for_a_call: float) -> None:
        now = time.perf_counter()
        earned = for_a_call + self.share_of(now - self._credited_at)
        self.credit, self._credited_at = min(self.credit + earned, _MOST_CREDIT), now

    def spend(self, seconds: float) -> None:
        self.credit -= seconds


class Fingerprinter:
    """`is_behind` says that a changing call has run since the journal's last digest."""

    def __init__(self, user_object: UserObject, state: ReplayState, *, is_behind: bool) -> None:
        self.user_object = user_object
        self.state = state
        self._allowance = Allowance()
        self._shape: set[object] = set()
        self._has_new_shape = False
        self.is_behind = self.lacks_a_fingerprint = is_behind
        self._taken: Taken | None = None  # since any of the user's code last ran
        self._is_digested = False  # then too
        self._calls = self._calls_of_the_last_step = 0
        self.digest_seconds = 0.0

    def forget_the_last(self) -> None:
        """Note that the user's code runs, and so may change the state."""
        self._taken, self._is_digested = None, False

    def after_call(self, record: Record, *, required: bool) -> None:
        """Give a call's record its fingerprint, if one can be afforded now."""
        self._allowance.earn(_SECONDS_A_CALL)
        self.is_behind, self._calls = True, self._calls + (record.kind != Kind.SETUP)
        is_affordable = self._allowance.credit >= 0 and not samples.device_is_busy()
        self.lacks_a_fingerprint = not (required or is_affordable)
        if not self.lacks_a_fingerprint:
            cpu_began = time.thread_time()
            record.fingerprint = trees.changes(self.taken().fingerprint, self.state.fingerprint)
            self._allowance.spend(time.thread_time() - cpu_began)

    def compare_with_the_journal(self) -> None:
        """Note if a recovery has left the state otherwise, as in what no checkpoint brings back."""
        if self.taken().fingerprint != self.state.fingerprint:
            self.is_behind = self.lacks_a_fingerprint = True

    def give(self, record: Record, *, with_a_digest: bool) -> None:
        """Give a record its fingerprint, and a digest if that is asked for or costs nothing."""
        self._put(record, self.as_it_is(with_a_digest=with_a_digest or self.is_whole()))

    def is_whole(self) -> bool:
        """Say whether the fingerprint has all of the state."""
        taken = self.taken()
        return not taken.is_partial and all(len(key) == 1 for key in taken.fingerprint)

    def as_it_is(self, *, with_a_digest: bool) -> Recorded:
        if not with_a_digest:
            return Recorded(self.taken().fingerprint, None)
        began = time.perf_counter()
        now = self._look({})
        self.digest_seconds = time.perf_counter() - began
        return now

    def _put(self, record: Record, now: Recorded) -> None:
        record.fingerprint = trees.changes(now.fingerprint, self.state.fingerprint)
        self.lacks_a_fingerprint = False
        if now.digest is not None:
            record.digest = trees.changes(now.digest, self.state.digest)
            self.is_behind, self._is_digested = False, True

    def taken(self) -> Taken:
        if self._taken is None:
            self._taken = self.user_object.fingerprint()
            if not self._taken.shape <= self._shape:
                self._shape |= self._taken.shape
                self._has_new_shape = True
        return self._taken

    def add_digest(self, record: Record, known: Mapping[object, Scan] | None = None) -> None:
        """Give a record its digest, if it needs one or one can be afforded.

        `known` has the scans of a copy that is being made.
        """
        is_step_end = record.step is not None
        if is_step_end and self._calls:
            self._calls, self._calls_of_the_last_step = 0, self._calls
        if known is None and (not self.is_behind or record.kind == Kind.READONLY):
            return
        # After the call that will probably be the step's last, it only comes a little earlier.
        is_due = is_step_end or self._calls == self._calls_of_the_last_step
        is_due |= known is not None or record.kind == Kind.SETUP
        spare = max(self._allowance.credit, Allowance.share_of(record.seconds))
        if not is_due and (record.fingerprint is None or self.digest_seconds > spare):
            return
        self._put(record, self.as_it_is(with_a_digest=True) if known is None else self._look(known))
        self._allowance.spend(0.0 if is_due else self.digest_seconds)

    def as_saved(self, known: Mapping[object, Scan]) -> Recorded:
        """Describe the state that has just been captured."""
        if self._is_digested and not self.user_object.has_threads():
            return Recorded(self.state.fingerprint, self.state.digest)
        self._taken = None
        return self._look(known)

    def _look(self, known: Mapping[object, Scan]) -> Recorded:
        """Take a digest, and the fingerprint of the same moment."""
        for _ in range(_TRIES):
            with ignoring(OSError, MemoryError, RuntimeError):  # the check then says less
                taken = self.taken()
                digest = self.user_object.digest(taken, known).entries
                if digest and self.user_object.has_threads():
                    self._taken = None
                if self.taken().fingerprint == taken.fingerprint:
                    return Recorded(taken.fingerprint, digest)
        return Recorded(self.taken().fingerprint, None)

    def take_new_shape(self) -> bool:
        """Say whether the state has gained an attribute or a type since this was last asked."""
        has_new_shape, self._has_new_shape = self._has_new_shape, False
        return has_new_shape
