"""Takes the fingerprints that go into the journal, as often as a small share of the time allows.

Most actors get one after every changing call. One with very many objects and very short calls gets
fewer, and one at each step's end.
"""

import time

from raykeep.actor.user_object import UserObject
from raykeep.replay.state import ReplayState
from raykeep.state import samples, trees

_SHARE_OF_THE_TIME = 0.008
_SECONDS_A_CALL = 5e-5
_MOST_CREDIT = 1.0


class Fingerprinter:
    def __init__(self, user_object: UserObject, state: ReplayState) -> None:
        self._user_object = user_object
        self._state = state
        self._credit, self._credited_at = _MOST_CREDIT, time.perf_counter()
        self._shape: set[object] = set()
        self._has_new_shape = False
        self._is_behind = False

    def after_call(self, *, required: bool) -> trees.Changes | None:
        """Return what has changed since the last one, or None if none can be afforded now."""
        began = time.perf_counter()
        earned = _SECONDS_A_CALL + _SHARE_OF_THE_TIME * (began - self._credited_at)
        self._credit, self._credited_at = min(self._credit + earned, _MOST_CREDIT), began
        self._is_behind = not required and (self._credit < 0 or samples.device_is_busy())
        if self._is_behind:
            return None
        cpu_began, taken = time.thread_time(), self._user_object.fingerprint()
        if not taken.shape <= self._shape:
            self._shape |= taken.shape
            self._has_new_shape = True
        changes = trees.changes(taken.fingerprint, self._state.fingerprint)
        self._credit -= time.thread_time() - cpu_began
        return changes

    def catch_up(self) -> trees.Changes | None:
        """Take the one that was put off, if any."""
        return self.after_call(required=True) if self._is_behind else None

    def take_new_shape(self) -> bool:
        """Say whether the state has gained an attribute or a type since this was last asked."""
        has_new_shape, self._has_new_shape = self._has_new_shape, False
        return has_new_shape
