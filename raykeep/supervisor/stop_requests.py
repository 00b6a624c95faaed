"""Receives the supervisor's signals and each `raykeep stop`, and turns them into a deadline."""

import os
import signal
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from raykeep.diagnose.jobs import cause_of_stop
from raykeep.history.postmortem import slurm_end
from raykeep.store import documents
from raykeep.store.folder import RunFolder
from raykeep.store.pulse import STOP_SIGNALS
from raykeep.store.stop import StopArbiter, StopRequest
from raykeep.store.supervision import SignalRecord, append_signal
from raykeep.supervisor import senders
from raykeep.util.log import ignoring

HANDLED_SIGNALS = frozenset(
    {*STOP_SIGNALS, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGXCPU}
)


class StopRequests(StopArbiter):
    def __init__(
        self, folder: RunFolder, grace: float, front: int, say: Callable[[str], None]
    ) -> None:
        super().__init__(grace, say)
        self._folder = folder
        self._front: int | None = front
        self._unread = b""
        self._interrupts: Counter[int] = Counter()  # by receiver, as one may go to every process
        self._hung_up = False
        self.signal = signal.SIGTERM  # to pass on
        self.count = 0  # of the signals so far
        os.set_blocking(front, False)

    def wait(self, seconds: float) -> None:
        """Wait for `seconds`, or until a signal comes or a child changes state."""
        info = signal.sigtimedwait({*HANDLED_SIGNALS, signal.SIGCHLD}, seconds)
        # In a process that was suspended beyond the timeout, CPython returns uninitialised memory.
        if info is not None and info.si_signo in HANDLED_SIGNALS and not info.si_errno:
            self.on_signal(senders.to_this_process(info))
        if self._front is not None:
            with ignoring(BlockingIOError):
                self._from_the_front(os.read(self._front, 1 << 16))

    def _from_the_front(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            self.on_signal(documents.decode(SignalRecord, line, Path()))
        if not data:
            self._front = None
            if not self._hung_up:  # after which a terminal may clear away what it had started
                self.count += 1
                self.request(StopRequest("killed", "the raykeep command was killed", 0.0))

    def on_signal(self, received: SignalRecord) -> None:
        append_signal(self._folder, received)
        self.count += 1
        if received.name == "SIGHUP":
            if not self._hung_up:
                self._announce(f"{received}; the job goes on")
            self._hung_up = True
            return
        self._interrupts[received.receiver_pid] += received.name == "SIGINT"
        at_once = received.name == "SIGQUIT" or self._interrupts[received.receiver_pid] > 1
        if self.stop is None:
            self.signal = signal.Signals[received.name]
        elif not at_once:
            return
        cause = cause_of_stop(received.name, received.time, slurm_end())
        self.request(StopRequest(cause, str(received), 0.0 if at_once else self.grace))

    def exchange(self, folder: RunFolder) -> None:
        """Take up a request that is in the folder, or leave ours there for a driver to find."""
        found = self.read(folder)
        if self.stop is not None and found != self.stop:
            self.write(folder, self.stop)
