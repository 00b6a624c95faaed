"""The driver's clean stop: at the end of the step if that fits the grace, else at the last mark."""

import math
import os
import select
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from enum import Enum
from typing import Any

from raykeep.diagnose.jobs import cause_of_stop
from raykeep.driver.callbacks.progress import say
from raykeep.driver.claim import Claim
from raykeep.driver.cluster import Cluster
from raykeep.driver.signal_handlers import SignalHandlers
from raykeep.errors import RaykeepError
from raykeep.store.supervision import EXIT_CODES, StopRequest, read_stop, write_stop
from raykeep.supervisor.postmortem import slurm_end

_POLL_SECONDS = 0.2
_CLOSING_SECONDS = 4.0  # of the grace, kept for ending the actors and Ray


class Stopped(SystemExit):
    """Leaves the block, and a script that does not catch it exits quietly as stopped."""

    def __init__(self) -> None:
        super().__init__(EXIT_CODES["stopped"])


class Interrupted(Stopped, KeyboardInterrupt):
    """After Ctrl-C, for code that catches that."""


class LoopPhase(Enum):
    CONNECTING = "an interruption would leave Ray half started"
    SETTING_UP = "there is no step to finish"
    STEP = "in the loop"
    FINISHING = "after the loop"
    CLOSING = "it is ending anyway"


class StopHandler:
    """A thread hears requests, since the main one may be deep in Ray or torch."""

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._claim: Claim | None = None
        self._lock = threading.RLock()
        self._phase, self._phase_began = LoopPhase.CONNECTING, 0.0
        self._step_seconds: deque[float] = deque(maxlen=8)
        self._filed: StopRequest | None = None
        self._interrupts = 0
        self._deadline = math.inf
        self._forced_at: float | None = None
        self._closed = threading.Event()
        self._cluster = Cluster()
        self._failure: dict[str, Any] | None = None
        self.request: StopRequest | None = None
        self.handlers = SignalHandlers()
        self._thread = threading.Thread(target=self._watch, name="raykeep-stop", daemon=True)

    def __enter__(self) -> "StopHandler":
        self.handlers.install()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        self.handlers.restore()

    def attend(self, claim: Claim) -> None:
        self._claim = claim
        self._thread.start()

    def close(self) -> None:
        self.enter(LoopPhase.CLOSING)
        self._closed.set()
        if self._thread.is_alive():
            self.handlers.wake()
            self._thread.join()

    def connected(self, cluster: Cluster) -> None:
        self.handlers.install()  # Ray has put one of its own in
        self._cluster = cluster
        self.enter(LoopPhase.SETTING_UP)

    def enter(self, phase: LoopPhase) -> None:
        """Raises if a stop is due and this would be new work."""
        with self._lock:
            self.handlers.withdraw_interruption()
            now = time.monotonic()
            if self._phase is LoopPhase.STEP:
                self._step_seconds.append(now - self._phase_began)
            if self._phase is not LoopPhase.CLOSING:
                self._listen()
            self._phase, self._phase_began = phase, now
        if phase is not LoopPhase.CLOSING and (self._forced_at or phase is not LoopPhase.FINISHING):
            self.raise_if_asked()

    def raise_if_asked(self) -> None:
        if self._failure is not None:
            raise RaykeepError(self._failure["error"]) from None
        if self.request is not None:
            raise (Interrupted if self.request.cause == "interrupted" else Stopped)() from None

    def ending(self) -> dict[str, Any] | None:
        """For `run.json`, if the run is ending for a reason known here."""
        if self.request is None:
            return self._failure
        return {
            "state": "stopped",
            "cause": self.request.cause,
            "evidence": [self.request.evidence],
        }

    def _watch(self) -> None:
        while not self._closed.is_set():
            select.select([self.handlers.fd], [], [], _POLL_SECONDS)
            with self._lock:
                self._listen()
                now = time.monotonic()
                if self._forced_at is None and self._is_overdue(now):
                    self._forced_at = now
                    if self._phase is not LoopPhase.CLOSING:
                        self.handlers.interrupt_main_thread()
                last = max(self._deadline - 0.5, (self._forced_at or now) + _CLOSING_SECONDS / 2)
                if now >= last and self.handlers.are_installed:
                    self._leave_now()

    def _listen(self) -> None:
        if self._claim is None:
            return
        folder = self._claim.folder
        if (filed := read_stop(folder)) is not None and filed != self._filed:
            self._filed = filed
            self._ask(filed)
        for name in self.handlers.heard():
            self._interrupts += name == "SIGINT"
            # After a failure, the SIGTERM is this thread's own.
            if not self._failure and (self.request is None or self._interrupts > 1):
                cause = cause_of_stop(name, time.time(), slurm_end())
                grace = 0.0 if self._interrupts > 1 else self._grace
                self._ask(stop := StopRequest(cause, f"the driver got {name}", grace))
                if read_stop(folder) is None:
                    with suppress(OSError):
                        write_stop(folder, stop)
                        self._filed = stop
        watching = self._phase is not LoopPhase.CLOSING and not (self.request or self._failure)
        if watching and (death := self._cluster.death()):
            self._fail(*death)

    def _ask(self, stop: StopRequest) -> None:
        grace = self._grace if stop.grace is None else stop.grace
        if self._failure is None and (deadline := time.monotonic() + grace) < self._deadline:
            self.request, self._deadline = stop, deadline
            if not self.handlers.is_supervised:
                say(stop.announcement(grace))

    def _fail(self, name: str, evidence: str) -> None:
        assert self._claim is not None
        error = f"the embedded Ray has died: {evidence}. The same command goes on"
        self._failure = {"state": "failed", "error": error, "cause": "node_lost"}
        self._failure |= {"evidence": [evidence], "died": name}
        self._deadline = time.monotonic() + _CLOSING_SECONDS
        with suppress(OSError, RaykeepError):  # now, as Ray may end this process at any moment
            self._claim.update(**self._failure)

    def _is_overdue(self, now: float) -> bool:
        left = self._deadline - _CLOSING_SECONDS - now
        if self._phase is LoopPhase.STEP and len(self._step_seconds) > 1:
            # Not even as quick a step as any lately would end in time.
            left -= max(min(self._step_seconds) - (now - self._phase_began), 0.0)
        return left <= 0 or (self._phase is LoopPhase.SETTING_UP and self._deadline < math.inf)

    def _leave_now(self) -> None:
        """The main thread does not answer, or Ray does not. The last mark needs neither."""
        assert self._claim is not None
        ending = self.ending() or {}
        try:
            if self._claim.info.state == "running":
                self._claim.update(**ending)
            if "error" in ending:
                say(f"raykeep: {ending['error']}")
            sys.stdout.flush()
        finally:
            self._cluster.kill()
            os._exit(EXIT_CODES[ending["state"]])
