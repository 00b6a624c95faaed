"""Sends the driver's control messages, and says what it waits for when an answer takes long."""

import math
import string
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from typing import TypeVar

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayTaskError

from raykeep.actor.process.control import ControlMessage, SaveNow
from raykeep.actor.process.waits import ReportedWaits, seconds_to_warn, warn
from raykeep.calls.messages import Arguments
from raykeep.calls.stream import CallRequest, is_done, stream_to
from raykeep.context import Launch
from raykeep.distributed.coordinator import Barrier
from raykeep.distributed.identity import ActorIdentity
from raykeep.driver.actors.ray_actors import RayActors
from raykeep.errors import RaykeepError
from raykeep.store.folder import DRIVER
from raykeep.store.status import read_current_status
from raykeep.util.log import ignoring

R = TypeVar("R")

# Of ranks that wait at a barrier. The driver asks one after another, which takes time too.
_FIRST_TIMEOUT, _TIMEOUT_AN_ACTOR, _LONGEST_TIMEOUT = 0.5, 0.02, 30.0
_NAMED = 3


class Wait:
    """One wait of the driver's. `what` is the thing that waits, in words."""

    def __init__(self, what: str) -> None:
        self.what = what
        self._began = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began


class Messenger:
    """`what` is the thing that waits for the answers, in words."""

    def __init__(self, launch: Launch, ray_actors: RayActors) -> None:
        self._launch = launch
        self._ray_actors = ray_actors
        self._reported = ReportedWaits()
        self.call_timeouts: dict[str, float] = {}  # by lone actor or group

    @property
    def seconds_to_warn(self) -> float:
        return seconds_to_warn(self._launch, min(self.call_timeouts.values(), default=None))

    def broadcast(
        self, firsts: Iterable[ActorIdentity], message: ControlMessage[R], what: str
    ) -> dict[ActorIdentity, list[R]]:
        """Send a message to every rank of these, and return each one's results by rank."""
        ranks = {first: first.all() for first in firsts}
        results = iter(self.ask([each for some in ranks.values() for each in some], message, what))
        return {first: [next(results) for _ in some] for first, some in ranks.items()}

    def ask(self, actors: list[ActorIdentity], message: ControlMessage[R], what: str) -> list[R]:
        """Return each one's result. Raises as soon as one fails, without waiting for the others."""
        request = CallRequest(message.method(), Arguments.of([message], {}))
        refs = {a.label: stream_to(self._ray_actors.address(a)).send(request) for a in actors}
        wait = Wait(what)
        try:
            while True:
                with ignoring(GetTimeoutError):
                    results: list[R] = ray.get(list(refs.values()), timeout=self.seconds_to_warn)
                    return results
                self._report_busy(wait, {label for label, ref in refs.items() if not is_done(ref)})
        except RayTaskError as error:
            if isinstance(error.cause, RaykeepError):
                raise error.cause from None
            raise
        except RayActorError as error:
            raise self._ray_actors.find_lost() or error from None

    def barriers(self) -> Iterator[Barrier]:
        """Yield one for each try, with a growing pause before it and a growing timeout."""
        pause, timeout = 0.0, _FIRST_TIMEOUT + _TIMEOUT_AN_ACTOR * self._ray_actors.size
        while True:
            yield Barrier(uuid.uuid4().hex, timeout)
            time.sleep(pause)
            pause, timeout = min(2 * pause + 0.001, 0.1), min(1.5 * timeout, _LONGEST_TIMEOUT)

    def save(self, pending: list[ActorIdentity]) -> bool:
        """Ask these to checkpoint until each has tried, and say whether all succeeded."""
        saved: dict[ActorIdentity, list[bool | None]] = {}
        wait = Wait("a checkpoint")
        for barrier in self.barriers():
            saved |= self.broadcast(pending, SaveNow(barrier), wait.what)
            if not (pending := [first for first, ranks in saved.items() if None in ranks]):
                break
            name, waited = pending[0].name, wait.seconds
            if waited >= self.seconds_to_warn:
                self.report(wait, f"a reply to {name}, or an ObjectRef that it holds")
            if waited >= self.call_timeouts.get(name, math.inf):
                break
        return all(map(all, saved.values()))

    def report(self, wait: Wait, waits_for: str) -> None:
        kind = wait.what.rstrip(string.digits), waits_for  # the ends of all steps are one kind
        if self._reported.is_news(kind, wait, max(wait.seconds, self.seconds_to_warn)):
            warn(self._launch, DRIVER, f"{wait.what} waits for {waits_for}")

    def _report_busy(self, wait: Wait, labels: Collection[str]) -> None:
        """Name the calls in flight of these actors. One that is recovering has its own notice."""
        with ignoring(OSError, RaykeepError):
            actors = read_current_status(self._launch.folder)["actors"]
            busy = [
                f"{a['name']} {a['doing']}" for a in actors if a["doing"] and a["name"] in labels
            ]
            if busy:
                self.report(wait, ", ".join(busy[:_NAMED]) + " and others" * (len(busy) > _NAMED))
