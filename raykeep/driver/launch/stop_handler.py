"""Stops the driver cleanly: at the step's end if that fits the grace, or else at the last mark."""

import math
import os
import select
import sys
import threading
import time
from collections import deque
from enum import Enum

from raykeep.diagnose.jobs import cause_of_stop
from raykeep.driver.cluster.connection import Cluster
from raykeep.driver.console import say
from raykeep.driver.launch.claim import Claim
from raykeep.driver.launch.signal_handlers import SignalHandlers
from raykeep.errors import RaykeepError
from raykeep.history.postmortem import slurm_end
from raykeep.store.states import Ending, RunState
from raykeep.store.stop import StopArbiter, StopRequest, read_stop
from raykeep.util.log import ignoring, reporting

_POLL_SECONDS = 0.2
_CLOSING_SECONDS = 4.0  # of the grace, kept for ending the actors and Ray


class Stopped(SystemExit):
    """Leaves the block, and a script that does not catch it exits quietly as stopped."""

    def __init__(self) -> None:
        super().__init__(RunState.STOPPED.exit_code)


class Interrupted(Stopped, KeyboardInterrupt):
    """The same after Ctrl-C, for code that catches `KeyboardInterrupt`."""


class LoopPhase(Enum):
    """Where the main thread of a running driver is, which decides what a stop waits for."""

    CONNECTING = "an interruption would leave Ray half started"
    SETTING_UP = "there is no step to finish"
    STEP = "in the loop"
    FINISHING = "after the loop"
    CLOSING = "it is ending anyway"


class StopHandler:
    """Listens on a thread of its own, since the main one may be deep in Ray or torch."""

    def __init__(self, grace: float) -> None:
        self._signals = SignalHandlers()
        self._arbiter = StopArbiter(grace, self._announce)
        self._claim: Claim | None = None
        self._cluster = Cluster()
        self._lock = threading.RLock()
        self._phase, self._phase_began = LoopPhase.CONNECTING, 0.0
        self._step_seconds: deque[float] = deque(maxlen=8)
        self._interrupts = 0
        self._failure: Ending | None = None  # the death of the embedded Ray, or of a plain actor
        self._failure_deadline = math.inf
        self._forced_at: float | None = None  # when the main thread was interrupted
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="raykeep-stop", daemon=True)

    def __enter__(self) -> "StopHandler":
        self._signals.install()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        self._signals.restore()

    def watch(self, claim: Claim) -> None:
        """Begin to act on signals, and on requests in the claimed folder."""
        self._claim = claim
        self._thread.start()

    def close(self) -> None:
        self.enter(LoopPhase.CLOSING)
        self._closed.set()
        if self._thread.is_alive():
            self._signals.wake()
            self._thread.join()

    def on_connected(self, cluster: Cluster) -> None:
        self._signals.install()  # Ray has put a handler of its own in
        self._cluster = cluster
        self.enter(LoopPhase.SETTING_UP)

    def enter(self, phase: LoopPhase) -> None:
        """Note the main thread's new phase. Raises if a stop is due and this would be new work."""
        with self._lock:
            self._signals.withdraw_interruption()
            now = time.monotonic()
            if self._phase is LoopPhase.STEP:
                self._step_seconds.append(now - self._phase_began)
            if self._phase is not LoopPhase.CLOSING:
                self._listen()
            self._phase, self._phase_began = phase, now
        if phase is not LoopPhase.CLOSING and (self._forced_at or phase is not LoopPhase.FINISHING):
            self.raise_if_asked()

    def raise_if_asked(self) -> None:
        self.raise_if_failed()
        if (stop := self._arbiter.stop) is not None:
            raise (Interrupted if stop.cause == "interrupted" else Stopped)() from None

    def ending(self) -> Ending | None:
        """Return how the run ends, if that is for a reason known here."""
        return self._arbiter.stop.ending() if self._arbiter.stop else self._failure

    def seconds_left(self) -> float:
        """Return the time until the main thread is interrupted. It is infinite with no stop."""
        return self._deadline - _CLOSING_SECONDS - time.monotonic()

    def seconds_to_close(self) -> float:
        """Return the time that is left, once Ray has ended, for the last uploads and events."""
        return self._arbiter.deadline - _CLOSING_SECONDS / 2 - time.monotonic()

    @property
    def _deadline(self) -> float:
        return min(self._arbiter.deadline, self._failure_deadline)

    def _announce(self, text: str) -> None:
        if not self._signals.is_supervised:  # or the supervisor has said it
            say(text)

    def _run(self) -> None:
        while not self._closed.is_set():
            select.select([self._signals.fd], [], [], _POLL_SECONDS)
            with self._lock, reporting("listening for a stop"):
                self._listen()
                self._enforce_deadline()

    def _listen(self) -> None:
        if self._claim is None:
            return
        folder, arbiter = self._claim.folder, self._arbiter
        names = self._signals.received()
        if self._failure is not None:  # after which a SIGTERM is this thread's own
            return
        arbiter.read(folder)
        for name in names:
            self._interrupts += name == "SIGINT"
            if arbiter.stop is None or self._interrupts > 1:
                cause = cause_of_stop(name, time.time(), slurm_end())
                grace = 0.0 if self._interrupts > 1 else arbiter.grace
                arbiter.request(stop := StopRequest(cause, f"the driver got {name}", grace))
                if read_stop(folder) is None:
                    arbiter.write(folder, stop)
        is_watching = self._phase is not LoopPhase.CLOSING and arbiter.stop is None
        if is_watching and (death := self._cluster.death()):
            name, evidence = death
            error = f"the embedded Ray has died: {evidence}. The same command goes on"
            self._fail(Ending(RunState.FAILED, "node_lost", [evidence], name, error))

    def fail(self, ending: Ending) -> None:
        """End the launch at once for a death, unless it is ending already. Any thread may call."""
        with self._lock:
            self._listen()
            if self._phase is not LoopPhase.CLOSING and self.ending() is None:
                self._fail(ending)

    def _fail(self, ending: Ending) -> None:
        assert self._claim is not None
        self._failure, self._failure_deadline = ending, time.monotonic() + _CLOSING_SECONDS
        with ignoring(OSError, RaykeepError):  # now, as Ray may end this process at any moment
            self._claim.end(ending)

    def raise_if_failed(self) -> None:
        if self._failure is not None:
            raise RaykeepError(self._failure.error) from None

    def _enforce_deadline(self) -> None:
        """Interrupt the main thread when time is up, and exit without it if that does not help."""
        now = time.monotonic()
        if self._forced_at is None and self._is_overdue(now):
            self._forced_at = now
            if self._phase is not LoopPhase.CLOSING:
                self._signals.interrupt_main_thread()
        last = max(self._deadline - 0.5, (self._forced_at or now) + _CLOSING_SECONDS / 2)
        if now >= last and self._signals.are_installed:
            self._exit_now()

    def _is_overdue(self, now: float) -> bool:
        left = self._deadline - _CLOSING_SECONDS - now
        if self._phase is LoopPhase.STEP and len(self._step_seconds) > 1:
            # Not even as quick a step as any lately would end in time.
            left -= max(min(self._step_seconds) - (now - self._phase_began), 0.0)
        return left <= 0 or (self._phase is LoopPhase.SETTING_UP and self._deadline < math.inf)

    def _exit_now(self) -> None:
        """Exit though the main thread or Ray does not answer. The last mark needs neither."""
        ending = self.ending()
        assert self._claim is not None
        assert ending is not None
        try:
            if self._claim.info.state == RunState.RUNNING:
                self._claim.end(ending)
            if ending.error is not None:
                say(f"raykeep: {ending.error}")
            sys.stdout.flush()
        finally:
            self._cluster.kill()
            os._exit(ending.state.exit_code)
