"""Runs the callbacks that `raykeep.start` is given, for the length of one launch."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from ray import cloudpickle

from raykeep import timeouts
from raykeep.driver.launch.claim import Claim
from raykeep.errors import RaykeepError
from raykeep.events import sidecar
from raykeep.events.callback import Callback
from raykeep.events.dispatcher import Dispatcher
from raykeep.events.sidecar import Sidecar
from raykeep.events.sources import Subject, old_records
from raykeep.store.states import RunState
from raykeep.util.periodic import Periodic

_LONGER_AT_THE_END = 6


class UserCallbacks:
    def __init__(self, given: Iterable[Callback]) -> None:
        if not isinstance(given, Iterable):
            raise RaykeepError(f"callbacks must be a list, not {given!r:.60}")
        given = list(given)
        for each in given:
            if not isinstance(each, Callback):
                raise RaykeepError(f"{each!r:.80} in callbacks is no instance of raykeep.Callback")
        self._here = [each for each in given if not each.own_process]
        apart = [each for each in given if each.own_process]
        self._apart = sidecar.pickled(apart, cloudpickle.dumps)

    @contextmanager
    def following(self, claim: Claim, seconds_left: Callable[[], float]) -> Iterator[None]:
        """Follow the launch. The block must have recorded how that ended."""
        if not self._here and not self._apart:
            yield
            return
        subject = Subject(claim.folder, claim.info.launch, old_records(claim.folder), time.time())
        dispatcher = Dispatcher(self._here, subject)
        helper = Sidecar(self._apart, subject) if self._apart else None
        watch = Periodic("watching the callbacks", 1.0, helper.check if helper else lambda: None)
        watch.start()
        try:
            yield
        finally:
            watch.stop()
            now, seconds = time.monotonic(), timeouts.current.last_events
            latest = now + max(seconds_left(), 1.0)
            dispatcher.close(min(now + seconds, latest))
            if helper is not None:
                # No later launch will send what a tracker of a finished run still lacks.
                seconds *= _LONGER_AT_THE_END if claim.info.state == RunState.FINISHED else 1
                helper.wait(min(now + seconds, latest))
